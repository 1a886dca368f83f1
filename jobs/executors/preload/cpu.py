"""Load LLVM, which links the kernels, for workers on the CPU."""

from . import preloading

with preloading():
    from ....kernels.backend import cpu  # noqa: F401
