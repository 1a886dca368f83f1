"""Run a model in a process of its own, so that its memory, threads, output and crashes stay out of the worker.

The process can be kept from one case to the next, with its imports and weights. It ends when its worker does.
"""

import atexit
import os
import pickle
import queue
import shutil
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
_POLL_SECONDS, _ENDING_SECONDS, _IDLE_SECONDS = 0.05, 5, 600
_PATH_BYTES = 4096


class _Process:
    """Is sent a folder on its standard input, calls the function in it, and leaves the result there."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        streams = {"stdin": subprocess.PIPE, "stdout": self._log, "stderr": self._log}
        command = [sys.executable, "-P", "-m", __name__]
        self.child = subprocess.Popen(command, 0, env=os.environ | environment, start_new_session=True, **streams)

    def call(self, function: Callable[[], Result], folder: Path) -> Result:
        (folder / "call").write_bytes(pickle.dumps(function))
        (answer := folder / "result").unlink(missing_ok=True)
        self._log.truncate(self._log.seek(0))
        with suppress(BrokenPipeError):
            os.write(self.child.stdin.fileno(), os.fsencode(folder))  # pyright: ignore[reportOptionalMemberAccess]
        while not answer.exists():
            with suppress(subprocess.TimeoutExpired):
                raise self._death(self.child.wait(_POLL_SECONDS))
        if isinstance(result := pickle.loads(answer.read_bytes()), ChildProcessError):
            raise result
        return result

    def _death(self, status: int) -> ChildProcessError:
        self._log.seek(0)
        words = "it was killed, perhaps for lack of memory" if status == -signal.SIGKILL else f"exit status {status}"
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2][:_LONGEST]
        return ChildProcessError(f"{words}, after {last!r}" if last else words)

    def end(self) -> None:
        """Closing its standard input ends it, and its children."""
        with self._log:
            try:
                self.child.communicate(timeout=_ENDING_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(self.child.pid, signal.SIGKILL)
                self.child.wait()


_idle: dict[_Process, tuple[object, threading.Timer]] = {}
"""Each kept process, with what it was kept for, and the timer that ends it if no further case comes."""


def call_apart(function: Callable[[], Result], folder: Path, environment: Mapping[str, str], model: str = "") -> Result:
    """Call `function` in another process, with temporary files in `folder`, and return its result.

    If it raises or dies, `ChildProcessError` gives its error or the last line that it printed. If it succeeds and a
    `model` is named, the process is kept for the next call with that model and environment.
    """
    purpose = (model, dict(environment))
    process = _take(purpose) or _Process(environment)
    try:
        result = process.call(function, folder.absolute())
    except BaseException:
        process.end()
        raise
    if not model:
        process.end()
        return result
    timer = threading.Timer(_IDLE_SECONDS, lambda: _idle.pop(process, None) and process.end())
    timer.daemon, _idle[process] = True, (purpose, timer)
    timer.start()
    return result


def _take(purpose: object) -> _Process | None:
    """A kept process for this purpose, if there is one. Others that it comes across are ended."""
    with suppress(KeyError):
        while True:
            process, (own, timer) = _idle.popitem()
            timer.cancel()
            if own == purpose and process.child.poll() is None:
                return process
            process.end()
    return None


@atexit.register
def end_kept_models() -> None:
    """Give back the memory of every model that this process has kept."""
    _take(None)


def _listen(folders: "queue.SimpleQueue[Path]", sockets: Path) -> None:
    """Kill this process and its children when the parent ends, which closes standard input however it ends."""
    while sent := os.read(0, _PATH_BYTES):
        folders.put(Path(os.fsdecode(sent)))
    shutil.rmtree(sockets, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


def _answer(folder: Path) -> None:
    tempfile.tempdir = str(folder)
    try:
        result = pickle.loads((folder / "call").read_bytes())()
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        words = " ".join(str(cause).replace(str(folder), "…").split())
        result = ChildProcessError(f"{type(cause).__name__}: {words[:_LONGEST]}")
    (folder / "unfinished").write_bytes(pickle.dumps(result))
    (folder / "unfinished").rename(folder / "result")


def _serve(sockets: Path) -> None:
    folders = queue.SimpleQueue[Path]()
    threading.Thread(target=_listen, args=[folders, sockets], daemon=True).start()
    while True:
        _answer(folders.get())


if __name__ == "__main__":
    _serve(Path(get_temp_dir()))  # sockets need a short path, so theirs is settled before any call
