"""A compiled kernel is used again until something that it is made from changes."""

import runpy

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
