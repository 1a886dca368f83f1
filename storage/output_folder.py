"""Lock an output folder. ctprep writes only to a folder that it created, and only one run at a time."""

import errno
import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import UsageError

_MARKER = ".ctprep"


def is_ours(folder: Path) -> bool:
    """Whether ctprep created this folder."""
    return (folder / _MARKER).is_file()


def made_by(folder: Path) -> str:
    """The command that created a folder, or "" if it is not ours."""
    return (folder / _MARKER).read_text("utf-8", "replace").strip() if is_ours(folder) else ""


@contextmanager
def claim(folder: Path, purpose: str, shared: bool = False) -> Iterator[None]:
    """Lock a folder that is new, empty, or was made by the command `purpose`; refuse any other.

    Several processes can hold a `shared` lock at once, as the tasks of a Slurm array do.
    """
    try:
        if folder.exists() and not is_ours(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise UsageError(f"{folder} exists and was not made by ctprep. Choose a new or empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        marker = (folder / _MARKER).open("a+", encoding="utf-8")
    except (PermissionError, NotADirectoryError) as error:
        raise UsageError(f"{folder} cannot be written to ({error.strerror}). Choose another folder.") from None
    with marker:
        try:
            fcntl.flock(marker, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # a mount without locks
                raise
        marker.seek(0)
        if not (earlier := marker.read().strip()):
            print(purpose, file=marker, flush=True)
        elif earlier != purpose:
            raise UsageError(f"{folder} holds the output of '{earlier}', not '{purpose}'. Choose another folder.")
        yield
