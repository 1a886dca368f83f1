"""`demo`, `inspect` and `bench`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from ... import jobs
from ...storage.errors import UsageError
from ..arguments import BenchArguments, DemoArguments, InspectArguments
from .common import conclude, show
from .generated import Given, command


@command(DemoArguments)
def demo(
    given: Given,
    serve: Annotated[
        bool,
        Option("--serve", help="Open the workspace on phantom livers. OUT is then ctprep-demo-workspace by default."),
    ] = False,
) -> None:
    if serve:
        from ..workspace.demo import make_demo
        from ..workspace.serving import require_extra
        from .serve import serve_until_stopped

        require_extra()
        make_demo(folder := Path(given.paths[0] if given.paths else f"{DemoArguments.out}-workspace"), **given.options)
        show([f"The workspace is in {folder}."])
        return serve_until_stopped(folder, browser=True)
    from ...engine.volumes.phantoms import write_cohort
    from ...storage.output_folder import claim

    out = Path(given.paths[0] if given.paths else DemoArguments.out)
    spec = jobs.specify("prepare", out / "phantoms", out, task="abdomen", **given.options)
    with claim(out, "prepare"):
        if (out / "cases.csv").exists() and not (out / "phantoms").exists():
            raise UsageError(f"{out} holds a real cohort. Choose another folder for the demo.")
        write_cohort(out / "phantoms")
    conclude(jobs.run(spec))


@command(InspectArguments)
def inspect(
    given: Given, as_json: Annotated[bool, Option("--json", help="Print every case, as JSON.")] = False
) -> None:
    from ..inspection import describe

    forecast = jobs.inspect(*given.paths, **given.options)
    show(json.dumps(asdict(forecast), indent=1).splitlines() if as_json else describe(forecast))


@command(BenchArguments)
def bench(given: Given, as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False) -> None:
    from ..benchmark import tabulate

    speed = jobs.bench(*given.paths, **given.options)
    show(json.dumps(asdict(speed), indent=1).splitlines() if as_json else tabulate(speed))
