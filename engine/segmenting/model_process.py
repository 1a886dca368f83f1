"""Run a model in a process of its own, so that its memory, threads, output and crashes stay out of the worker."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.util import get_temp_dir
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")

_LONGEST = 300


def call_apart(function: Callable[[], Result], folder: Path, environment: Mapping[str, str]) -> Result:
    """Call `function` in a new process, with temporary files in `folder`, and return its result.

    If it raises or dies, `ChildProcessError` gives its error or the last line that it printed.
    """
    (folder / "call").write_bytes(pickle.dumps(function))
    command = [sys.executable, "-P", "-m", __name__, folder]
    with tempfile.TemporaryFile(dir=folder) as log:
        streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        with subprocess.Popen(command, env=os.environ | environment, start_new_session=True, **streams) as process:
            status = process.wait()
        with suppress(FileNotFoundError):
            if isinstance(result := pickle.loads((folder / "result").read_bytes()), ChildProcessError):
                raise result
            return result
        log.seek(0)
        words = "it was killed, perhaps for lack of memory" if status == -signal.SIGKILL else f"exit status {status}"
        last = log.read().decode(errors="replace").strip().rpartition("\n")[2][:_LONGEST]
        raise ChildProcessError(f"{words}, after {last!r}" if last else words)


def _follow_parent() -> None:
    """Kill this process and its children when the parent ends, which closes standard input however it ends."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def _serve(folder: Path) -> None:
    threading.Thread(target=_follow_parent, daemon=True).start()
    get_temp_dir()  # sockets need a short path, so theirs is settled first
    tempfile.tempdir = str(folder)
    try:
        result = pickle.loads((folder / "call").read_bytes())()
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        words = " ".join(str(cause).replace(str(folder), "…").split())
        result = ChildProcessError(f"{type(cause).__name__}: {words[:_LONGEST]}")
    (folder / "result").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
