"""The host twin of the nvImageCodec calls that ctprep makes."""

from types import SimpleNamespace

import cupy
import imagecodecs

BackendKind = SimpleNamespace(GPU_ONLY=2, HYBRID_CPU_GPU=3)
ColorSpec = SimpleNamespace(UNCHANGED=0)
Backend, CodeStream, DecodeParams = int, bytes, SimpleNamespace


class Decoder:
    def __init__(self, max_num_cpu_threads, backends):
        pass

    def decode(self, streams, params, cuda_stream):
        assert params.allow_any_depth and params.color_spec == ColorSpec.UNCHANGED
        cupy.counts.update({"launches": 1, "bytes to device": sum(map(len, streams))})
        return list(map(_decode, streams))


def _decode(stream):
    try:
        values = imagecodecs.jpeg2k_decode(stream)
    except RuntimeError:
        return None
    return cupy.ndarray(values.reshape(*values.shape[:2], -1))
