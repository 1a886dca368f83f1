"""JPEG 2000 and HTJ2K frames, decoded on a GPU by nvImageCodec."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from ..backend.device import Device
from ..backend.vocabulary import Array


def decode_jpeg2000(device: Device, frames: Sequence[bytes], threads: int) -> Array | None:
    """Greyscale codestreams as one array on the device: frame, row, column. None if one fails, or they differ in kind.

    The library parses packets on the host, with `threads` threads.
    """
    if (library := _library()) is None:
        return None
    xp = device.xp
    settings = library.DecodeParams(allow_any_depth=True, color_spec=library.ColorSpec.UNCHANGED)
    stream = xp.cuda.get_current_stream()
    try:
        decoder = _decoder(threading.get_ident(), threads)
        images = decoder.decode(list(map(library.CodeStream, frames)), params=settings, cuda_stream=stream.ptr)
        planes = [xp.asarray(image) for image in images if image is not None]
    except (RuntimeError, ValueError):  # the library's C++ exceptions arrive as either
        return None
    if len(planes) != len(frames):
        return None
    if len({(plane.shape, plane.dtype) for plane in planes}) > 1 or planes[0].shape[2:] not in ((), (1,)):
        return None
    stack = xp.concatenate(planes).reshape(len(planes), *planes[0].shape[:2])
    stream.synchronize()  # the images' memory is the library's, and goes when they do
    return stack


@cache
def _library() -> Any:
    os.environ.setdefault("PYNVIMGCODEC_VERBOSITY", "0")
    try:
        with _without_stderr():
            from nvidia import nvimgcodec  # pyright: ignore
    except (ImportError, RuntimeError):
        return None
    return nvimgcodec


@cache
def _decoder(thread: int, threads: int) -> Any:
    """One for each calling thread. Its CPU decoders are left out: what the GPU cannot decode goes to ours."""
    library = _library()
    kinds = (library.BackendKind.GPU_ONLY, library.BackendKind.HYBRID_CPU_GPU)
    return library.Decoder(max_num_cpu_threads=threads, backends=[library.Backend(kind) for kind in kinds])


@contextmanager
def _without_stderr() -> Iterator[None]:
    """As it loads, the library tells users to install its TIFF and JPEG parts, which ctprep does not use."""
    sys.stderr.flush()
    usual = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(usual, 2)
        os.close(usual)
