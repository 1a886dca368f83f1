"""Read each file of weights only once in a model's process."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

_loaded: dict[tuple[str, int, str], Any] = {}


@contextmanager
def weights_kept(folder: Path) -> Iterator[None]:
    """Within this block, `torch.load` remembers the files in `folder`.

    MONAI bundles and TotalSegmentator both call it for every scan, and neither has a way to be handed a loaded model.
    """
    import torch

    load = torch.load

    def remembered(f: Any, *args: Any, **options: Any) -> Any:
        if not (isinstance(f, str | Path) and Path(os.path.abspath(f)).is_relative_to(folder.absolute())):
            return load(f, *args, **options)
        if (key := (str(f), os.stat(f).st_mtime_ns, repr((args, options)))) not in _loaded:
            _loaded[key] = load(f, *args, **options)
        return copy.copy(_loaded[key]) if isinstance(_loaded[key], dict) else _loaded[key]

    with patch.object(torch, "load", remembered):
        yield
