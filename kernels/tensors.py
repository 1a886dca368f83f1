"""Let a kernel for 3-D arrays take torch tensors, MONAI MetaTensors, channel axes and 2-D images.

PyTorch is never imported here: whoever holds a tensor has imported it already.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from .backend.device import device_of, get_device, is_on_gpu
from .backend.vocabulary import Array
from .masks.regions import Regions
from .resampling.sampling import Sampling

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
Arguments = dict[str, Any]

_OTHER_ARRAYS = ("mask", "inside", "avoid")
"""Parameters that hold an array on the same grid as the first."""
_FLAT = 1
"""The axis that a 2-D image gains. It is not the first, so that its rows stay as far apart as SciPy has them."""


def for_any_array(kernel: Kernel, *, gives_voxels: bool = True, in_2d: bool = True) -> Kernel:
    """Wrap a kernel whose first parameter is a 3-D array.

    Args:
        gives_voxels: Whether arrays in its result lie on a grid. Only those keep a MetaTensor's metadata.
        in_2d: Whether it means anything for a 2-D image.
    """
    signature = inspect.signature(kernel)
    first = next(iter(signature.parameters))

    @wraps(kernel)
    def call(*positional: Any, **keywords: Any) -> Any:
        arguments: Arguments = signature.bind(*positional, **keywords).arguments
        if type(given := arguments[first]) is tuple and len(given) == 2 and isinstance(given[1], int):
            given = arguments[first] = given[0]  # a map of pieces with their count
        names = [name for name in arguments if name == first or name in _OTHER_ARRAYS]
        axes = _spatial_axes(given, arguments) if in_2d else 3
        with _on_card_of(given):
            arguments |= {name: _as_array(arguments[name]) for name in names if _is_tensor(arguments[name])}
            result = _over_channels(kernel, arguments, [first, *names], axes)
            if not _is_tensor(given):
                return result
            parts = [as_tensor(part) for part in (result if type(result) is tuple else [result])]
        if gives_voxels and hasattr(given, "affine"):
            parts = [_with_metadata(p, given, arguments, axes) if _is_tensor(p) else p for p in parts]
        return tuple(parts) if type(result) is tuple else parts[0]

    call.__module__ = __package__ or ""  # where pickle finds it
    return cast(Kernel, call)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _spatial_axes(array: Any, arguments: Arguments) -> int:
    """Three, unless there are only two, or a tensor comes with two lengths or with the affine of a 2-D image."""
    if not _is_tensor(array):
        return 2 if getattr(array, "ndim", 3) == 2 else 3
    lengths = [np.shape(arguments[name]) for name in ("spacing", "shape") if name in arguments]
    is_flat = hasattr(array, "affine") and array.affine.shape[-1] == 3
    return 2 if array.ndim == 2 or (2,) in lengths or (is_flat and (3,) not in lengths) else 3


def _on_card_of(array: Any) -> AbstractContextManager[Any]:
    """Kernels are launched on the current GPU, which cannot read another's memory."""
    if _is_tensor(array) and array.is_cuda:
        return get_device("cuda").xp.cuda.Device(array.device.index)
    is_cupy = isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))
    return get_device("cuda").xp.cuda.Device(array.device.id) if is_cupy else nullcontext()


def _as_array(tensor: Any) -> Array:
    """A NumPy or CuPy view of a tensor's memory. DLPack makes CuPy's stream wait for PyTorch's."""
    if getattr(tensor, "pending_operations", None):
        raise ValueError("the MetaTensor has lazy transforms pending; apply them first, as with ApplyPending")
    if tensor.device.type not in ("cpu", "cuda"):
        raise TypeError(f"kernels run on the CPU or on CUDA, and this tensor is on {tensor.device}; call .cpu() first")
    torch = sys.modules["torch"]
    plain = tensor.as_subclass(torch.Tensor).detach()
    plain = plain.float() if plain.dtype == torch.bfloat16 else plain  # NumPy has no such type
    return get_device("cuda").xp.from_dlpack(plain) if plain.is_cuda else plain.numpy()


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_on_gpu(value)


def as_tensor(value: Any) -> Any:
    """A tensor over the memory of a NumPy or CuPy array. Anything else is returned as it is."""
    if not _is_array(value):
        return value
    torch = sys.modules["torch"]
    return torch.from_dlpack(value) if is_on_gpu(value) else torch.from_numpy(value)


def _over_channels(kernel: Callable[..., Any], arguments: Arguments, arrays: list[str], axes: int) -> Any:
    """Each axis before the spatial ones is a stack of images. An array that lacks it serves them all."""
    rank = getattr(arguments[arrays[0]], "ndim", 0)
    if rank <= axes or not len(arguments[arrays[0]]):
        return _in_2d(kernel, arguments, arrays) if rank == axes == 2 else kernel(**arguments)
    stacks = {name: arguments[name] for name in arrays if getattr(arguments[name], "ndim", 0) == rank}
    if len(counts := {len(stack) for stack in stacks.values()}) > 1:
        raise ValueError(f"the arrays have different numbers of channels: {sorted(counts)}")
    channels = ({name: stack[n] for name, stack in stacks.items()} for n in range(counts.pop()))
    return _stacked([_over_channels(kernel, arguments | channel, arrays, axes) for channel in channels])


def _stacked(results: list[Any]) -> Any:
    """Arrays gain a first axis. Anything else, and a mesh, becomes a list."""
    if _is_array(first := results[0]):
        return first[None] if len(results) == 1 else device_of(first).xp.stack(results)
    if type(first) is tuple and _is_array(first[0]) and not _is_array(first[1]):
        return tuple(_stacked(list(parts)) for parts in zip(*results, strict=True))
    return results


def _in_2d(kernel: Callable[..., Any], arguments: Arguments, arrays: list[str]) -> Any:
    changed = {name: arguments[name][:, None] for name in arrays if arguments[name] is not None}
    for name in ("spacing", "shape"):
        if np.ndim(given := arguments.get(name, 1)):
            if len(given) != 2:
                raise ValueError(f"the image is 2-D, not 3-D, so its {name} has two numbers; got {given}")
            changed[name] = (given[0], min(given) if name == "spacing" else 1, given[1])
    return _flattened(kernel(**arguments | changed))


def _flattened(result: Any) -> Any:
    if isinstance(result, Regions):
        return replace(result, starts=np.delete(result.starts, _FLAT, 1), stops=np.delete(result.stops, _FLAT, 1))
    if type(result) is tuple:
        return result[::2] if isinstance(result[0], slice) else tuple(map(_flattened, result))
    return result.squeeze(_FLAT) if _is_array(result) and result.ndim == 3 else result


def _with_metadata(result: Any, source: Any, arguments: Arguments, axes: int) -> Any:
    """A MetaTensor with a copy of the source's metadata, and the affine of the result's own grid."""
    out, size = type(source)(result).copy_meta_from(source), source.affine.shape[-1]
    to_source = np.eye(size)
    if isinstance(sampling := arguments.get("sampling"), Sampling):
        if sampling.slices is not None or sampling.warp:
            raise ValueError("no affine describes a warped or unevenly sampled MetaTensor; give its as_tensor()")
        to_source[:3] = sampling.matrix
    elif "shape" in arguments:
        step = np.divide(source.shape[-axes:], result.shape[-axes:])
        to_source[range(axes), range(axes)], to_source[:axes, -1] = step, step / 2 - 0.5
    else:
        return out
    out.affine = source.affine @ source.affine.new_tensor(to_source)
    out.meta.pop("pixdim", None)  # the file's, which no longer holds
    return out
