"""One suite for every device. CTPREP_TEST_DEVICE picks it: cpu (the default), cuda, stand-in or simulator."""

import os

import numpy as np
import pytest
from ctprep.kernels.backend.device import to_host

DEVICE = os.environ.get("CTPREP_TEST_DEVICE", "cpu")


class Harness:
    """Runs a kernel function on the device under test, with host arrays in and out."""

    small = DEVICE == "simulator"

    def __init__(self):
        self.xp = np if DEVICE == "cpu" else __import__("cupy")

    def __call__(self, function, *args, **options):
        def put(value):
            return self.xp.asarray(value) if isinstance(value, np.ndarray) and DEVICE != "cpu" else value

        before = [arg.copy() if isinstance(arg, np.ndarray) else None for arg in args]
        sent = [put(arg) for arg in args]
        result = function(*sent, **{name: put(value) for name, value in options.items()})
        for arg, copy in zip(sent, before, strict=True):
            if copy is not None:
                np.testing.assert_array_equal(to_host(arg), copy, "an input was changed")
        return self._get(result)

    def _get(self, value):
        if type(value) is tuple:
            return tuple(map(self._get, value))
        if getattr(value, "ndim", 0):
            assert isinstance(value, self.xp.ndarray), "the result is not on the input's device"
        return to_host(value)

    def shapes(self, seed, count, largest=40):
        """Random shapes; the simulator gets fewer and smaller ones."""
        size = (2 if self.small else count, 3)
        return np.random.default_rng(seed).integers(1, 7 if self.small else largest, size).tolist()


@pytest.fixture(scope="session")
def run():
    return Harness()
