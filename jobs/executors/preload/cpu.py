"""Load Numba for workers on the CPU."""

from ..quick_imports import import_without_extras
from . import preloading

with preloading():
    import_without_extras("numba.np.arraymath")
    from numba.core.registry import cpu_target

    from ....kernels.backend import cpu  # noqa: F401

    cpu_target.target_context.refresh()  # pyright: ignore[reportAttributeAccessIssue]
