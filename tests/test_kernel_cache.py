"""A compiled kernel is used again until something that it is made from changes."""

import os
import runpy
import subprocess
import sys

from ctprep.kernels.backend import compiling


def test_the_key_follows_helpers_and_constants_in_other_files(tmp_path):
    def key(helper="def twice(x): return 2 * x", limit=3, unused=0):
        compiling._digest.cache_clear()
        (tmp_path / "helper.py").write_text(helper)
        (tmp_path / "kernel.py").write_text("def body(x): return min(twice(x), LIMIT)")
        names = {"twice": runpy.run_path(tmp_path / "helper.py")["twice"], "LIMIT": limit, "OTHER": unused}
        exec(compile((tmp_path / "kernel.py").read_text(), tmp_path / "kernel.py", "exec"), names)
        return compiling.cache_key(names["body"], "cpu", ())

    assert key() == key(unused=1)
    assert len({key(), key(limit=4), key(helper="def twice(x): return x + x")}) == 3


def test_a_cached_kernel_runs_without_numba_unless_it_is_damaged_or_calls_numbas_runtime(tmp_path):
    (tmp_path / "bodies.py").write_text("""
import math, sys
import numpy as np
from ctprep.kernels.backend.cpu import Partial

def plain(rows, terms, flip):
    return (rows[1, 1] + terms[0] * terms[1]) * (-1 if flip else 1)

def special(x):
    return math.gamma(x)

rows = np.arange(12, dtype=np.int16).reshape(3, 4)
assert [Partial(plain, view)((np.float32(0.5), 4), True) for view in (rows, rows[:, ::2])] == [-7, -8]
print("numba" in sys.modules)
if sys.argv[1:]:
    assert Partial(special)(5.0) == 24
""")

    def imports_numba(*args):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output([sys.executable, tmp_path / "bodies.py", *args], env=environment) == b"True\n"

    assert [imports_numba("special"), imports_numba("special")] == [True, False]
    file = next(tmp_path.glob("ctprep/cpu/plain-*"))
    file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    assert imports_numba()
