"""Every file under a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..output_folder import is_ours


def walk(root: Path, closed: list[OSError]) -> Iterator[str]:
    """Visible files in a fixed order. Links are followed, each folder once; our own output folders are passed over.

    `closed` gains an error for each folder that cannot be listed.
    """
    seen = set()
    for folder, folders, files in os.walk(root, onerror=closed.append, followlinks=True):
        here, status = Path(folder), os.stat(folder)
        if (status.st_dev, status.st_ino) in seen or (here != root and is_ours(here)):
            folders.clear()
            continue
        seen.add((status.st_dev, status.st_ino))
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        yield from (os.path.join(folder, name) for name in sorted(files) if not name.startswith("."))
