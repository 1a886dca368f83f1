"""The GPU's decoders, as the readers in `storage` ask for them."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...kernels.backend.device import Device, to_host
from ...kernels.backend.threads import get_threads
from ...kernels.backend.vocabulary import Array
from ...kernels.codecs.inflate import BYTES_PER_OUTPUT_BYTE, inflate_gzip
from ...kernels.codecs.jpeg2000 import decode_jpeg2000


@dataclass(frozen=True)
class GpuDecoder:
    """A `storage.decoder.Decoder`."""

    device: Device
    memory: int
    """The bytes of GPU memory that decoding may take."""

    def buffer(self, size: int) -> Array:
        from ...kernels.backend.cuda import pinned

        return pinned(size)

    def inflate(self, data: Array, max_bytes: int) -> Array | None:
        return inflate_gzip(self.device, data, min(max_bytes, self.memory // BYTES_PER_OUTPUT_BYTE))

    def decode_jpeg2000(self, frames: Sequence[bytes]) -> Array | None:
        return decode_jpeg2000(self.device, frames, get_threads())

    def to_host(self, array: Array) -> Array:
        return to_host(array)
