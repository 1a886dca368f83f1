"""The process that local workers are forked from. It imports nothing heavy, so it can be started first."""

import fcntl
import multiprocessing
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from multiprocessing import forkserver, util
from pathlib import Path

_PREFIX, _LOCK = "ctprep-run-", "lock"


@cache
def process_scratch() -> Path:
    """A private temporary folder that lasts as long as this process. Those of killed processes are removed."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(OSError), lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    held = (folder / "new").open("w")
    with suppress(OSError):  # without locks, nobody can tell that it is stale
        fcntl.flock(held, fcntl.LOCK_EX)
        (folder / "new").rename(folder / _LOCK)

    def remove() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        held.close()

    util.Finalize(None, remove, exitpriority=-1000)  # after multiprocessing has removed its own part
    return folder


def start_fork_server(device: str = "cpu", for_dicom: bool = False) -> None:
    """Start it, unless it runs. It loads the workers' libraries for a device while this process loads its own."""
    usual, tempfile.tempdir = tempfile.tempdir, str(process_scratch())
    try:
        util.get_temp_dir()  # where its socket will be
    finally:
        tempfile.tempdir = usual
    multiprocessing.set_forkserver_preload(
        [f"{__package__}.preload.{name}" for name in [device, *["dicom"] * for_dicom]]
    )
    forkserver.ensure_running()
