"""Voxels that are slow to decode, kept from the survey of a case until its run."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...kernels.device import Device
from ...storage.cases import Scan
from ...storage.files import Digests, digest_json, read_json, stamp, write_json
from ...storage.volume import Volume
from .inputs import Inputs

_SECONDS_A_VOXEL = 6e-9
"""Input that loads faster than this, as a .nii.gz does, is decoded again as quickly as it could be copied."""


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
    if seconds < _SECONDS_A_VOXEL * inputs.image.grid.voxels:
        return
    try:
        slot.mkdir(parents=True, exist_ok=True)
        for number, array in enumerate([inputs.image.array, *inputs.layers.values()]):
            np.save(slot / f"{number}.npy", array)
        read = [(str(path), value) for path, value in digests.items()]
        facts = {"layers": list(inputs.layers), "notes": inputs.notes, "digests": read}
        write_json(slot / "facts.json", facts)
    except OSError:  # no room after all
        shutil.rmtree(slot, ignore_errors=True)


def take(slot: Path, scan: Scan, device: Device, digests: Digests) -> Inputs | None:
    try:
        facts = read_json(slot / "facts.json")
        image, *layers = (np.asarray(np.load(slot / f"{n}.npy", "c")) for n in range(len(facts["layers"]) + 1))
    except FileNotFoundError:
        return None
    finally:
        shutil.rmtree(slot, ignore_errors=True)
    digests |= {Path(path): value for path, value in facts["digests"]}
    named = dict(zip(facts["layers"], layers, strict=True))
    return Inputs(scan.subject, Volume(image, scan.header()[0]), named, facts["notes"], device)
