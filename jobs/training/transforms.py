"""MONAI dictionary transforms that run on ctprep's kernels. They need the `torch` extra."""

from collections.abc import Hashable, Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from ... import kernels
from ...kernels.resampling.sampling import ALIGNED_VOXELS, ClampedSampling

try:
    torch: Any = import_module("torch")
    monai: Any = import_module("monai")
except ImportError as error:
    raise ImportError(f'ctprep\'s transforms need its torch extra: pip install ".[torch]" ({error})') from None

Sample = dict[Hashable, Any]
Keys = Hashable | Sequence[Hashable]

_MODES = ("bilinear", "trilinear", "linear", "nearest", "labels")


class _Resample(monai.transforms.SpatialResample):
    """MONAI's resampler, with our kernels for grids whose axes align. It keeps MONAI's records, and so its inverse."""

    def __call__(self, img: Any, dst_affine: Any = None, spatial_size: Any = None, **options: Any) -> Any:
        mode, is_lazy = options.get("mode") or self.mode, options.get("lazy") or False
        is_plain = (options.get("padding_mode") or self.padding_mode) == "border" and not options.get("align_corners")
        is_ours = mode in _MODES and is_plain and not is_lazy and isinstance(img, monai.data.MetaTensor)
        if not is_ours or (matrix := _aligned(img, dst_affine, spatial_size)) is None:
            return super().__call__(img, dst_affine, spatial_size, **options | {"mode": _for_monai(mode)})
        axes, source = img.ndim - 1, img.as_tensor()
        if mode == "nearest":
            result = _nearest(source, matrix, spatial_size)
        else:
            full = np.eye(4)[:3]
            full[np.ix_(range(3 - axes, 3), range(3 - axes, 4))] = matrix[:axes]
            sampling = ClampedSampling((1,) * (3 - axes) + tuple(map(int, spatial_size)), full)  # type: ignore
            volumes = source if axes == 3 else source[:, None]
            sample = kernels.sample_labels if mode == "labels" else kernels.sample_image
            result: Any = sample(volumes, sampling).reshape(len(source), *map(int, spatial_size))
        settings = {"dtype": "float64", "mode": str(mode), "padding_mode": "border", "align_corners": False}
        record = self.track_transform_meta(
            img,
            affine=torch.from_numpy(matrix),
            extra_info=settings | {"src_affine": monai.data.to_affine_nd(axes, img.affine)},
            transform_info=self.get_transform_info(),
        )
        return monai.data.MetaTensor(result.float()).copy_meta_from(record)

    def inverse(self, data: Any) -> Any:
        record = self.pop_transform(data)
        options, size = dict(record["extra_info"]), record["orig_size"]
        options |= {"dtype": getattr(torch, options["dtype"]), "align_corners": options["align_corners"] is True}
        with self.trace_transform(False):
            return self(data, options.pop("src_affine"), size, **options)


def _for_monai(mode: Any) -> Any:
    return "nearest" if mode == "labels" else mode


def _aligned(image: Any, affine: Any, size: Sequence[int]) -> Any:
    """The matrix from a new index to an old one. None if it turns or shears, changes nothing, or is not for us."""
    axes = image.ndim - 1
    is_supported = axes in (2, 3) and image.device.type in ("cpu", "cuda") and not image.requires_grad
    if not is_supported or len(size) != axes or image.pending_operations:
        return None
    matrix = np.linalg.solve(*(monai.data.to_affine_nd(axes, own).cpu().numpy() for own in (image.affine, affine)))
    skew = np.abs(matrix[:axes, :axes] * (1 - np.eye(axes))) @ np.array(size)
    is_same = tuple(size) == image.shape[1:] and np.allclose(matrix, np.eye(axes + 1), atol=monai.data.utils.AFFINE_TOL)
    return None if is_same or skew.max() > 2 * ALIGNED_VOXELS else matrix


def _nearest(source: Any, matrix: Any, size: Sequence[int]) -> Any:
    """MONAI picks the indices along each axis, so that a sample halfway between two voxels goes where it sends it."""
    layer = monai.networks.layers.AffineTransform(mode="nearest", padding_mode="border", align_corners=False)
    for axis, count in enumerate(size):
        line, others = torch.eye(len(size) + 1, dtype=torch.float64), [1] * len(size)
        line[axis, axis], line[axis, -1] = matrix[axis, axis], matrix[axis, -1]
        before, after = ([*others[:axis], int(n), *others[axis + 1 :]] for n in (source.shape[axis + 1], count))
        ramp = torch.arange(before[axis], dtype=torch.float64).reshape(1, 1, *before)
        picks = layer(ramp, line, after).reshape(-1).long().to(source.device)
        source = (
            torch.gather(source, -1, picks.expand(*source.shape[:-1], -1))
            if axis + 1 == len(size)
            else source.index_select(axis + 1, picks)
        )
    return source


class Spacingd(monai.transforms.Spacingd):
    """MONAI's `Spacingd`, with the same grid, values and inverse, on ctprep's kernels.

    MONAI's own code runs for what they do not cover: splines, a sheared grid, other padding, gradients, and lazy use.

    Args:
        keys: The entries of a sample to resample. Each is a MetaTensor with a channel axis.
        pixdim: The new voxel size in millimetres: one number, or one for each axis in the array's order.
        mode: For all keys or for each: "bilinear", "nearest", or "labels", which is smoother than "nearest": each voxel
            takes the label with the largest linear weight.
        **options: Any other keyword of MONAI's transform.

    >>> from ctprep.jobs import CaseDataset
    >>> sample = Spacingd(["image", "label"], 3.0, mode=["bilinear", "labels"])(CaseDataset("prepared")[0])
    """

    def __init__(
        self, keys: Keys, pixdim: float | Sequence[float], *, mode: str | Sequence[str] = "bilinear", **options: Any
    ) -> None:
        super().__init__(keys, pixdim, mode=mode, **options)
        self.spacing_transform.sp_resample = _Resample(lazy=self.lazy)


class _KeepsGrid(monai.transforms.MapTransform, monai.transforms.InvertibleTransform):
    """Changes only values. Its inverse passes a prediction through, so that the spatial transforms can be undone."""

    def __call__(self, data: Mapping[Hashable, Any]) -> Sample:
        return {
            **data,
            **{
                key: self._apply(monai.utils.convert_to_tensor(data[key], track_meta=True))
                for key in self.key_iterator(data)
            },
        }

    def _apply(self, image: Any) -> Any:
        raise NotImplementedError

    def inverse(self, data: Mapping[Hashable, Any]) -> Sample:
        """Return the sample as it is, since the grid has not changed.

        Args:
            data: A sample, or a prediction in its place.
        """
        return dict(data)


class Distanced(_KeepsGrid):
    """Replace each channel of a mask by its distance map, in the millimetres of its affine.

    Args:
        keys: The entries of a sample to replace. Each has a channel axis, and every voxel that is not zero counts.
        signed: Whether to give `signed_distance`, which is negative inside, in place of `distance_transform`.
        allow_missing_keys: Whether a sample may lack some of the keys.

    >>> from ctprep.jobs import CaseDataset
    >>> sample = Distanced("label", signed=True)(CaseDataset("prepared")[0])
    """

    def __init__(self, keys: Keys, *, signed: bool = False, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self._kernel = kernels.signed_distance if signed else kernels.distance_transform

    def _apply(self, image: Any) -> Any:
        return self._kernel(image, monai.data.affine_to_spacing(image.affine, image.ndim - 1).tolist())


class LargestComponentd(_KeepsGrid):
    """Keep only the largest connected piece of each class, as MONAI's `KeepLargestConnectedComponentd` does.

    Args:
        keys: The entries of a sample to change. Each is a label map with one channel, or has a channel for each class.
        labels: The values, or the channels, to clean. By default all but 0.
        connectivity: Neighbours share a face (6), at least an edge (18), or at least a corner (26).
        allow_missing_keys: Whether a sample may lack some of the keys.

    >>> from ctprep.jobs import CaseDataset
    >>> sample = LargestComponentd("label", labels=[1])(CaseDataset("prepared")[0])
    """

    def __init__(
        self,
        keys: Keys,
        *,
        labels: Sequence[int] | None = None,
        connectivity: int = 26,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self._labels, self._connectivity = labels, connectivity

    def _apply(self, image: Any) -> Any:
        out = image.clone()
        voxels = out.as_tensor().detach()
        if len(voxels) > 1:
            for channel in range(1, len(voxels)) if self._labels is None else self._labels:
                self._clean(voxels[channel], voxels[channel] != 0)
            return out
        regions = kernels.measure_labels(voxels[0])
        for value in regions.present.tolist():
            if self._labels is None or value in self._labels:
                part = voxels[0][regions.box(value)]
                self._clean(part, part == value)
        return out

    def _clean(self, voxels: Any, mask: Any) -> None:
        pieces, count = kernels.connected_components(mask, self._connectivity)
        if count > 1:
            voxels.masked_fill_(mask & (pieces != int(kernels.measure_labels(pieces).sizes.argmax())), 0)
