"""Read a sorted stack of DICOM slices as a volume."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..cases import Mask, Traits
from ..decoder import Decoder, current_decoder
from ..errors import CaseError
from ..files import Digests, digest
from ..grid import Array, Grid
from ..volume import Collector, Spots, Volume
from . import jpeg2000
from .jpeg import has_blank
from .parts import Encoding, signature
from .pixels import IN_PLACE, Damaged, NoDecoder, codec_of, compressed_frames, open_frames, read_frame, to_hu
from .privacy import name_file, scrub_for

AGAIN = "Copy or export the file again."
_FRAMES_AT_ONCE = 32
_GPU_VOXELS_AT_ONCE = 2**25
_SAMPLED = (0.3, 0, 1)
"""Where in the stack the second reader samples. Of compressed frames it takes only the first of these."""
_UNSCALED = (("slope", 1.0), ("intercept", 0.0))


@contextmanager
def blaming(path: str, subject: str) -> Iterator[None]:
    """Turn any error from parsing or decoding a file into a `CaseError` that names the file."""
    try:
        yield
    except (CaseError, MemoryError):
        raise
    except Exception as error:
        cause, remedy = f"it is damaged and cannot be decoded ({type(error).__name__})", AGAIN
        if isinstance(error, EOFError):
            cause = "the file is truncated"
        elif isinstance(error, Damaged):
            cause = str(error)
        elif isinstance(error, NoDecoder):
            cause, remedy = error.args
        elif isinstance(error, OSError) and error.strerror:
            cause, remedy = f"it cannot be read ({error.strerror})", "Check that it is there, and its permissions."
        raise CaseError(f"{subject}, {name_file(path)}", cause, remedy, "conversion_failure") from None


def check_unchanged(file: BinaryIO, offset: int, indexed: int, path: str, subject: str) -> None:
    """Positions and rescale come from the index, so they fit only the file that was indexed."""
    if signature(file, offset) != indexed:
        remedy = "Wait until nothing writes to the input, and run the command again."
        raise CaseError(f"{subject}, {name_file(path)}", "the file changed during the run", remedy, "changed_input")


def read_file(path: str, offset: int, indexed: int, subject: str, digests: Digests) -> bytes:
    """The bytes of a file whose `signature` is still the `indexed` one."""
    data = Path(path).read_bytes()
    check_unchanged(BytesIO(data), offset, indexed, path, subject)
    digests[Path(path)] = digest(data)
    return data


def _rescaling(frame: Array) -> tuple[float, float]:
    slope, intercept = (usual if np.isnan(frame[key]) else float(frame[key]) for key, usual in _UNSCALED)
    return slope, intercept


@dataclass(frozen=True, eq=False)
class Series:
    """One volume of a DICOM series: its frames in order, and their grid."""

    subject: str
    paths: Mapping[int, str]
    """By the numbers in the frames' "file" field."""
    encodings: Mapping[int, Encoding]
    """By the numbers in their "part" field."""
    frames: Array
    copies: Array
    """Pairs of frames that seem to be the same image."""
    grid: Grid
    notes: tuple[str, ...]
    traits: Traits
    tolerance_mm: float
    """How far a pixel may lie from its place on the grid, which evens out rounding in the headers."""
    masks: tuple[Mask, ...] = ()

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(map(Path, self.paths.values()))

    def scrub(self, text: str) -> str:
        """The name of a file that lies beside this series, without its patient's name or ID, or a date."""
        return scrub_for(text, next(iter(self.paths.values())))

    @property
    def is_lossless_jpeg2000(self) -> bool:
        return all(encoding.syntax in jpeg2000.LOSSLESS for encoding in self.encodings.values())

    def header(self) -> tuple[Grid, tuple[str, ...]]:
        return self.grid, self.notes

    def read(self, digests: Digests, threads: int = 1) -> Volume:
        decoder = current_decoder() if self.is_lossless_jpeg2000 else None
        if not (collector := self._decode_on_gpu(decoder, digests) if decoder else None):
            collector = Collector(self.grid.shape, "image", self.subject)
            for hu in self.decode(self.frames, digests, threads):
                collector.add(hu)
        pairs = zip(*(self.decode(side, digests, threads) for side in self.copies.T), self.copies, strict=True)
        for kept, copy, pair in pairs:
            if not np.array_equal(kept, copy):
                names = " and ".join(name_file(self.paths[file]) for file in pair["file"])
                cause = f"{names} are different images at one position, and nothing in their headers tells them apart"
                raise CaseError(self.subject, cause, "Remove the one that does not belong.")
        return Volume(collector.array, self.grid, self._spots())

    def _decode_on_gpu(self, decoder: Decoder, digests: Digests) -> Collector | None:
        """None if the host must read the series. It then finds any fault again, and words it."""
        files: dict[int, list[bytes]] = {}
        try:
            for frame in self.frames:
                if (file := int(frame["file"])) not in files:
                    with blaming(self.paths[file], self.subject):
                        data = read_file(
                            self.paths[file], int(frame["offset"]), int(frame["signature"]), self.subject, digests
                        )
                        files[file] = compressed_frames(data, int(frame["offset"]), self.encodings[int(frame["part"])])
            streams = [files[int(frame["file"])][int(frame["frame"])] for frame in self.frames]
            if any(map(has_blank, streams)):
                return None
        except (CaseError, IndexError):
            return None
        collector, step = None, max(1, _GPU_VOXELS_AT_ONCE * len(streams) // self.grid.voxels)
        checked: set[bytes] = set()
        kinds = [(n // step, self.encodings[int(f["part"])], _rescaling(f)) for n, f in enumerate(self.frames)]
        for (_, encoding, (slope, intercept)), group in groupby(zip(kinds, streams, strict=True), itemgetter(0)):
            stored = jpeg2000.decode_on_gpu(decoder, [stream for _, stream in group], encoding, checked)
            if stored is None:
                return None
            collector = collector or Collector(self.grid.shape, "image", self.subject, like=stored)
            collector.add(to_hu(stored, slope, intercept, encoding.padding))
        return collector

    def _spots(self) -> Spots:
        from .second_reader import sample

        is_compressed = any(map(codec_of, self.encodings.values()))
        frames = self.frames[[int(at * (len(self.frames) - 1)) for at in _SAMPLED[: 1 if is_compressed else None]]]
        found = []
        for file in np.unique(frames["file"]).tolist():
            own = frames[frames["file"] == file]
            with blaming(self.paths[file], self.subject):
                found += sample(self.paths[file], own["frame"].tolist(), codec_of(self.encodings[int(own["part"][0])]))
            self._check_unchanged(own[0])
        world, values, zeros = zip(*found, strict=True)
        return Spots("pydicom", np.concatenate(world), np.concatenate(values), zeros[0], self.tolerance_mm)

    def _check_unchanged(self, frame: Array) -> None:
        path = self.paths[int(frame["file"])]
        with blaming(path, self.subject), open(path, "rb") as file:
            check_unchanged(file, int(frame["offset"]), int(frame["signature"]), path, self.subject)

    def decode(self, frames: Array, digests: Digests, threads: int = 1) -> Iterator[Array]:
        """Each frame in HU, in order."""
        held: dict[int, Callable[[int], Array]] = {}
        read_in_parts = []

        def open_file(frame: Array) -> Callable[[int], Array]:
            path, encoding = self.paths[int(frame["file"])], self.encodings[int(frame["part"])]
            offset = int(frame["offset"])
            if encoding.frames > 1 and encoding.syntax in IN_PLACE:
                self._check_unchanged(frame)
                read_in_parts.append(frame)
                return partial(read_frame, path, offset, encoding)
            return open_frames(
                read_file(path, offset, int(frame["signature"]), self.subject, digests), offset, encoding
            )

        def one(frame: Array) -> Array:
            file = int(frame["file"])
            with blaming(self.paths[file], self.subject):
                stored = (held.get(file) or open_file(frame))(int(frame["frame"]))
            return to_hu(stored, *_rescaling(frame), self.encodings[int(frame["part"])].padding)

        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(frames), _FRAMES_AT_ONCE):
                block = frames[start : start + _FRAMES_AT_ONCE]
                for frame in block:
                    if self.encodings[int(frame["part"])].frames > 1 and (file := int(frame["file"])) not in held:
                        with blaming(self.paths[file], self.subject):
                            held[file] = open_file(frame)
                yield from (pool.map if threads > 1 else map)(one, block)
        for frame in read_in_parts:
            self._check_unchanged(frame)
