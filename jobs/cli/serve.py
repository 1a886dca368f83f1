"""`serve`."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .ask import LlmModel, LlmUrl, Plans
from .common import show

_HEAD_START_SECONDS = 2
"""For the first picture, before the kernels are loaded."""


def serve(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="The output folder of any job, or an empty one.")],
    port: Annotated[int | None, Option(metavar="N", help="By default the first free port from 8642.")] = None,
    plans: Plans = None,
    segmenter: Annotated[
        str | None, Option(metavar="NAME|FOLDER", help="For uploaded scans without masks, as for liver.")
    ] = None,
    sam2: Annotated[
        str | None, Option(metavar="NAME|FOLDER", help="Have clicks use SAM 2, such as facebook/sam2.1-hiera-tiny.")
    ] = None,
    llm_url: LlmUrl = None,
    llm_model: LlmModel = None,
    browser: Annotated[bool, Option(help="Open the page, if this machine has a desktop.")] = True,
) -> None:
    options = {"port": port, "plans": plans, "segmenter": segmenter, "sam2": sam2}
    serve_until_stopped(folder, browser, **options, llm_url=llm_url, llm_model=llm_model)


def serve_until_stopped(folder: Path, browser: bool, **options: Any) -> None:
    from ..workspace.serving import serve
    from ..workspace.warming import warm_up

    with serve(folder, **options) as server, suppress(KeyboardInterrupt):
        tunnel = f"ssh -N -L {server.port}:127.0.0.1:{server.port} USER@THIS_MACHINE"
        show([f"Open {server.url}", f"From another machine, first run: {tunnel}", "Stop with Ctrl-C."])
        if browser:
            _open_browser(server.url)
        time.sleep(_HEAD_START_SECONDS)
        with suppress(OSError):
            warm_up()
        server.wait()


def _open_browser(url: str) -> None:
    """Through a private file, since every user of the machine can read a program's arguments."""
    import webbrowser

    from ..executors.fork_server import process_scratch

    if sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        (page := process_scratch() / "open.html").write_text(f'<meta http-equiv="refresh" content="0;url={url}">')
        webbrowser.open(page.as_uri())
