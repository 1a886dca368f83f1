"""Every file under a folder, through links too."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from ..cases import SPLIT_ORDER
from ..output_folder import is_ours
from .naming import split_of


def walk(root: Path, closed: list[OSError]) -> Iterator[str]:
    """Visible files in a fixed order, without our own output folders. `closed` gains each folder that is unreadable.

    A folder is listed where it lies, and once for each split under which it is linked.
    """
    seen, above, linked = set(), {}, set()
    for folder, folders, files in os.walk(root, onerror=closed.append, followlinks=True):
        here, parent, real = Path(folder), os.path.dirname(folder), os.path.realpath(folder)
        linked |= {folder} if parent in linked or (here != root and here.is_symlink()) else set()
        route = real, split_of(here.relative_to(root).parts), folder in linked
        if route in seen or real in above.get(parent, ()) or (here != root and is_ours(here)):
            folders.clear()
            continue
        seen.add(route)
        above[folder] = (*above.get(parent, ()), real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        yield from (os.path.join(folder, name) for name in sorted(files) if not name.startswith("."))


def routes(root: Path, files: Iterable[str]) -> list[list[str]]:
    """The paths of each file. First is the one that counts: in the latest split, and else through a link."""
    real, found = cache(os.path.realpath), defaultdict(list)
    for file in files:
        found[real(os.path.dirname(file)), os.path.basename(file)].append(file)

    def merit(file: str) -> tuple[int, bool]:
        parts = Path(file).parent.relative_to(root).parts
        return (None, *SPLIT_ORDER).index(split_of(parts)), real(os.path.dirname(file)) != os.path.join(
            real(root), *parts
        )

    return [sorted(paths, key=merit, reverse=True) if len(paths) > 1 else paths for paths in found.values()]
