"""The verifiers' arithmetic: plain float64 NumPy at single points, sharing no code with the kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import cast

import numpy as np

from ...kernels.backend.device import is_on_gpu, to_host
from ...storage.errors import CaseError
from ...storage.files import Digests, digest
from ...storage.grid import Array, Box, Grid, intersection, relative, shape_of, within
from ...storage.zarr.shards import DamagedStore, Shards
from ...storage.zarr.store import Store
from .sample import gather

_CORNERS = np.array(list(product((0, 1), repeat=3)))
_SPLINE_REACH = 10
_RUN_BLOCK = 1 << 18


@dataclass(eq=False)
class VerificationFailed(Exception):
    """Raised by `require`, and turned into a CaseError by `verifying`."""

    finding: str
    remedy: str | None = None


def require(condition: object, finding: str, remedy: str | None = None) -> None:
    """Fail the verification unless `condition` holds. Give a `remedy` if the input is at fault, and not ctprep."""
    if not condition:
        raise VerificationFailed(finding, remedy)


@contextmanager
def verifying(subject: str) -> Iterator[None]:
    """Quarantine the case if a `require` fails within the block, or if its store cannot be read back."""
    remedy = "Nothing was stored. Run the command again; if this repeats, report it as a fault in ctprep."
    try:
        yield
    except VerificationFailed as failure:
        cause = failure.finding if failure.remedy else f"verification failed: {failure.finding}"
        raise CaseError(subject, cause, failure.remedy or remedy, "verification") from None
    except (DamagedStore, FileNotFoundError) as error:
        raise CaseError(subject, f"verification failed: {error}", remedy, "verification") from None


def read_back_layer(store: Store, layer: str, grid: Grid, box: Box, digests: Digests) -> Array:
    """Read and hash a stored label layer, require it to be on `grid` and empty outside `box`, and return the box."""
    require(store.grid(layer) == grid, f"{layer} is not on the planned grid")
    shards, stored_voxels = Shards(store.array_path(layer)), 0
    inside = np.zeros(shape_of(box), shards.dtype)
    for slab in shards.layout.slabs:
        for own, chunk in shards.chunks(slab, digests):
            stored_voxels += np.count_nonzero(chunk)
            if shared := intersection(where := within(slab, own), box):
                inside[relative(box, shared)] = chunk[relative(where, shared)]
    require(np.count_nonzero(inside) == stored_voxels, f"{layer} has voxels far from every mask")
    return inside


def read_back_file(store: Store, name: str, digests: Digests) -> bytes:
    """Read and hash one of a store's attachments."""
    content = store.attachment(name).read_bytes()
    digests[store.attachment(name)] = digest(content)
    return content


def label_pieces(mask: Array, rank: int) -> tuple[Array, int]:
    """SciPy's connected components and their number. Voxels join by a face (rank 1) or even by a corner (rank 3)."""
    from scipy import ndimage

    return cast(tuple[Array, int], ndimage.label(mask, ndimage.generate_binary_structure(3, rank)))


def depth_inside(index: Array, shape: tuple[int, ...]) -> Array:
    """How many voxels each point is from leaving an array; negative outside it."""
    return np.minimum(index + 0.5, np.array(shape) - 0.5 - index).min(axis=1)


def neighbours(array: Array, index: Array) -> tuple[Array, Array]:
    """The eight voxels around each point, and their linear weights."""
    last = np.array(array.shape) - 1
    index = np.clip(index, 0, last)
    low = np.floor(index).astype(int)
    ends, shares = np.stack([low.T, np.minimum(low + 1, last).T]), np.stack([1 - (index - low).T, (index - low).T])
    corners = (_CORNERS, np.arange(3))  # the points run along the last axis, where NumPy is quickest
    return gather(array, ends[corners].transpose(0, 2, 1)).T, shares[corners].prod(axis=1).T


def linear(array: Array, index: Array) -> tuple[Array, Array]:
    """The interpolated value at each point, and the range of the voxels that it rests on."""
    values, weights = neighbours(array, index)
    return (values * weights).sum(axis=1), np.ptp(values.astype(float), axis=1)


def cubic(array: Array, index: Array) -> tuple[Array, Array]:
    """As `linear`, by solving for the B-spline through a mirrored patch around each point."""
    offsets = np.arange(1 - _SPLINE_REACH, 1 + _SPLINE_REACH)
    solve = np.linalg.inv(_basis(offsets[:, None] - offsets))
    weights = _basis((index % 1)[..., None] - offsets) @ solve
    mirrors = [np.pad(np.arange(n), _SPLINE_REACH + 1, "reflect") for n in array.shape]
    taps = np.floor(index).astype(int)[..., None] + offsets + _SPLINE_REACH + 1
    z, y, x = (mirror[taps[:, axis]] for axis, mirror in enumerate(mirrors))
    patches = _patches(array, z, y, x)
    flat = patches.reshape(len(index), len(offsets) ** 2, len(offsets))
    rows = np.einsum("nrx,nx->nr", flat, weights[:, 2]).reshape(len(index), len(offsets), len(offsets))
    values = np.einsum("nzy,nz,ny->n", rows, weights[:, 0], weights[:, 1])
    return values, np.ptp(flat, axis=(1, 2)).astype(float)


def _patches(array: Array, z: Array, y: Array, x: Array) -> Array:
    """For each row of the indices along the three axes, the cube of voxels that they span."""
    if is_on_gpu(array):
        return to_host(array[z[:, :, None, None], y[:, None, :, None], x[:, None, None]]).astype(np.float32)
    is_plain = np.all([line[:, -1] - line[:, 0] == z.shape[1] - 1 for line in (z, y, x)], axis=0)
    patches = np.empty((len(z), *[z.shape[1]] * 3), np.float32)
    for n, (zs, ys, xs) in enumerate(zip(z, y, x, strict=True)):
        if is_plain[n]:
            patches[n] = array[zs[0] : zs[-1] + 1, ys[0] : ys[-1] + 1, xs[0] : xs[-1] + 1]
        else:
            patch = array[tuple(slice(line.min(), line.max() + 1) for line in (zs, ys, xs))]
            patches[n] = patch[zs - zs.min()][:, ys - ys.min()][..., xs - xs.min()]
    return patches


def _basis(distance: Array) -> Array:
    return (np.maximum(2 - np.abs(distance), 0) ** 3 - 4 * np.maximum(1 - np.abs(distance), 0) ** 3) / 6


def _changes(flat: Array) -> Iterator[Array]:
    """The indices of the values that differ from the one before, some at a time."""
    for at in range(0, flat.size - 1, _RUN_BLOCK):
        block = flat[at : at + _RUN_BLOCK + 1]
        changes = np.packbits(block[1:] != block[:-1])  # they are few, and quicker to find eight at a time
        busy = np.flatnonzero(changes != 0)
        bits = np.flatnonzero(np.unpackbits(changes[busy]).view(bool))
        yield busy[bits >> 3] * 8 + (bits & 7) + at + 1


@dataclass(frozen=True)
class Runs:
    """A label map as runs of equal values in C order."""

    starts: Array
    values: Array
    voxels: int

    @staticmethod
    def of(labels: Array) -> "Runs":
        flat = labels.reshape(-1)
        if is_on_gpu(flat):  # by CuPy's own functions
            starts = np.flatnonzero(np.concatenate([flat[:1] == flat[:1], flat[1:] != flat[:-1]]))
        else:
            starts = np.concatenate([[0], *_changes(flat)])
        starts, values = to_host(starts), to_host(flat[starts])
        return Runs(starts, values, flat.size)

    @cached_property
    def lengths(self) -> Array:
        return np.diff(self.starts, append=self.voxels)

    @cached_property
    def _last_runs(self) -> Array:
        """For each value, the number of its last run, or -1 if it has none."""
        last = np.full(int(self.values.max()) + 1, -1)
        last[self.values] = np.arange(len(self.values))
        return last

    def sizes(self) -> dict[int, int]:
        """The voxel count of each class that is present."""
        counts = np.bincount(self.values, self.lengths)
        return {value: int(counts[value]) for value in np.flatnonzero(counts).tolist() if value}

    def edges(self, count: int, rng: np.random.Generator) -> Array:
        """Flat indices of labelled voxels at the ends of runs: some at random, and one of every class."""
        chosen = np.concatenate([rng.integers(len(self.values), size=count), self._last_runs[self._last_runs >= 0]])
        chosen = chosen[self.values[chosen] != 0]
        stops = np.where(chosen + 1 < len(self.starts), self.starts.take(chosen + 1, mode="clip"), self.voxels)
        return np.concatenate([self.starts[chosen], stops - 1])
