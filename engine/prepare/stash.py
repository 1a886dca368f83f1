"""Decoded voxels, kept from the survey of a case until its run."""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...kernels.backend.device import Device
from ...kernels.backend.vocabulary import Array
from ...storage.cases import Scan
from ...storage.errors import Doubt
from ...storage.files import Digests, digest_json, read_json, stamp, write_json
from ...storage.volume import Volume
from .inputs import Inputs

_WORTH = 0.6
"""Writing may take this share of the time that decoding took."""
_BLOCK_BYTES = 2**22
_paces: dict[Path, float] = {}
"""Where this process has given up: the seconds that it expects a byte to take. They fade, so it tries again."""
_CAUTION, _FADING = 2, 0.97


@dataclass(frozen=True)
class Stash:
    folder: Path
    """Scratch, which lasts for one run."""
    cases: frozenset[str]
    """Those that there is room for."""

    def slot(self, case: str, series: str, files: Sequence[Path]) -> Path | None:
        """It is named after the files as they are now, so a change to one leaves it unused."""
        with suppress(OSError):
            return self.folder / digest_json([case, series, stamp(files)]) if case in self.cases else None


def put(slot: Path, inputs: Inputs, digests: Digests, seconds: float) -> None:
    """Keep the voxels that took `seconds` to decode, unless the disk proves too slow or too full for that to pay."""
    arrays = [inputs.image.array, *inputs.layers.values()]
    allowed = _WORTH * seconds / sum(array.nbytes for array in arrays)
    if _paces.get(slot.parent, 0) > allowed:
        _paces[slot.parent] *= _FADING
        return
    with suppress(OSError):
        slot.mkdir(parents=True, exist_ok=True)
        if all(_write(slot / str(number), array, allowed) for number, array in enumerate(arrays)):
            read = [(str(path), value) for path, value in digests.items()]
            facts = {"layers": list(inputs.layers), "types": [array.dtype.str for array in arrays]}
            facts |= {"notes": [(note, isinstance(note, Doubt)) for note in inputs.notes], "region": inputs.region}
            return write_json(slot / "facts.json", facts | {"digests": read})
    shutil.rmtree(slot, ignore_errors=True)


def _write(path: Path, array: Array, allowed: float) -> bool:
    data, start = array.reshape(-1).view(np.uint8), time.perf_counter()
    with path.open("wb") as file:
        for at in range(0, data.size, _BLOCK_BYTES):
            file.write(data[at : at + _BLOCK_BYTES].data)
            pace = (time.perf_counter() - start) / (file.tell() + _BLOCK_BYTES)
            if pace > allowed:
                _paces[path.parents[1]] = _CAUTION * pace
                return False
    return True


def take(slot: Path, scan: Scan, device: Device, digests: Digests) -> Inputs | None:
    grid = scan.header()[0]
    try:
        facts = read_json(slot / "facts.json")
        maps = (np.memmap(slot / str(n), dtype, "c", shape=grid.shape) for n, dtype in enumerate(facts["types"]))
        image, *layers = map(np.asarray, maps)
    except FileNotFoundError:
        return None
    finally:
        shutil.rmtree(slot, ignore_errors=True)
    digests |= {Path(path): value for path, value in facts["digests"]}
    named = dict(zip(facts["layers"], layers, strict=True))
    notes: list[str] = [Doubt(note) if is_doubt else note for note, is_doubt in facts["notes"]]
    return Inputs(scan.subject, Volume(image, grid), named, notes, device, facts["region"])
