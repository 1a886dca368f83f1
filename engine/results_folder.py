"""The output folder. A case appears in it whole, by one rename, or not at all."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..storage.zarr.store import Store

_SUFFIX = ".ome.zarr"


@dataclass(frozen=True)
class ResultsFolder:
    root: Path
    lane: str = ""
    """Tells apart runs that share the folder, so that each sweeps only its own scratch."""

    @property
    def scratch(self) -> Path:
        return self.root / ".staging" / self.lane

    @property
    def cache(self) -> Path:
        return self.root / ".cache"

    def store(self, case: str) -> Store:
        return Store(self.root / "cases" / f"{case}{_SUFFIX}")

    def stored_cases(self) -> list[str]:
        return [path.name.removesuffix(_SUFFIX) for path in (self.root / "cases").glob(f"*{_SUFFIX}")]

    @contextmanager
    def staging(self, case: str) -> Iterator[Store]:
        """A temporary store that becomes the case's if the block succeeds."""
        scratch, target = self.scratch / uuid.uuid4().hex, self.store(case).path
        try:
            yield Store(scratch / "new")
            target.parent.mkdir(exist_ok=True)
            if target.exists():
                target.rename(scratch / "old")
            (scratch / "new").rename(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def retire(self, case: str) -> bool:
        """Move an earlier run's store out of the cohort, without deleting it. False if there is none."""
        path = self.store(case).path
        if not path.exists():
            return False
        target = self.root / "retired" / path.name
        target.parent.mkdir(exist_ok=True)
        shutil.rmtree(target, ignore_errors=True)
        path.rename(target)
        return True

    def sweep(self) -> None:
        """Remove what an interrupted run left half written."""
        shutil.rmtree(self.scratch, ignore_errors=True)
