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
    from ctprep.jobs.worker import in_process

    def here(runner, work, items, *_):
        return ((item, in_process(runner._terms, work, item, lambda: None)) for item in items)

    monkeypatch.setattr(Runner, "map", here)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
