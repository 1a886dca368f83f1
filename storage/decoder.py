"""Letting a GPU decode for the readers, so that voxels reach it compressed and stay there.

A reader offers the decoder what it can take. On None it decodes on the host as usual, so the voxels and the error
messages are the same either way.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from .grid import Array


class Decoder(Protocol):
    """Its results are CuPy arrays, which NumPy's functions accept and keep on the GPU."""

    def buffer(self, size: int) -> Array:
        """Bytes on the host to read a file into."""
        ...

    def inflate(self, data: Array, max_bytes: int) -> Array | None:
        """The content of a gzip file, if its checksum agrees."""
        ...

    def decode_jpeg2000(self, frames: Sequence[bytes]) -> Array | None:
        """Greyscale codestreams as one array: frame, row, column."""
        ...

    def to_host(self, array: Array) -> Array: ...


_decoder: ContextVar[Decoder | None] = ContextVar("decoder", default=None)


@contextmanager
def decoding_with(decoder: Decoder | None) -> Iterator[None]:
    """Within this block, readers may return volumes that are on the decoder's GPU."""
    token = _decoder.set(decoder)
    try:
        yield
    finally:
        _decoder.reset(token)


def current_decoder() -> Decoder | None:
    return _decoder.get()
