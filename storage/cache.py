"""A cache on disk that survives being interrupted."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any


class DiskCache:
    """JSON values by key, appended to a file one a line. With no path it remembers nothing."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._offsets: dict[str, int] = {}
        if path is not None:
            with suppress(FileNotFoundError), path.open("rb") as file:
                offset = 0
                for line in file:
                    self._offsets[line.partition(b" ")[0].decode("ascii", "replace")] = offset
                    offset += len(line)

    def get(self, key: str) -> Any:
        """The value, or None if it is absent or its line was cut short."""
        if self._path is not None and key in self._offsets:
            with self._path.open("rb") as file, suppress(ValueError):
                file.seek(self._offsets[key] + len(key))
                return json.loads(file.readline())
        return None

    def values(self) -> Iterator[Any]:
        """Every whole value, oldest first."""
        if self._path is not None and self._offsets:
            with suppress(FileNotFoundError), self._path.open("rb") as file:
                for line in file:
                    with suppress(ValueError):
                        yield json.loads(line.partition(b" ")[2])

    def put(self, key: str, value: Any) -> None:
        if self._path is not None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                self._offsets[key] = file.tell() + 1
                file.write(f"\n{key} {json.dumps(value, separators=(',', ':'))}".encode())
