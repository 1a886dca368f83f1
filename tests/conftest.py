import os
import sys

import pytest


def pytest_sessionfinish(session):
    """Under the simulator, a kernel that no test launched fails the run."""
    if os.environ.get("CTPREP_COVER_KERNELS"):
        from ctprep.kernels.teams import KERNELS

        if missed := [body.__name__ for body in KERNELS if body not in sys.modules["simulator"].LAUNCHED]:
            print(f"\nnever launched on CUDA: {missed}")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def inline(monkeypatch):
    """Run cases in this process, without Dask: quicker, and patches reach them."""
    from ctprep.jobs.cluster import Runner

    monkeypatch.setattr(Runner, "map", lambda _, work, items, peak_bytes=0: ((item, work(item)) for item in items))


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
