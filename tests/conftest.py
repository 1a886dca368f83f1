import os
import shutil
import sys

import pytest


def pytest_runtest_setup(item):
    """Without the real scans, a test that needs them is skipped, except in CI, where it fails."""
    if item.get_closest_marker("real_data"):
        from helpers import SHARED

        if not SHARED.is_dir():
            stop = pytest.fail if os.environ.get("CI") else pytest.skip
            stop(f"The real scans are not in {SHARED}. Set CTPREP_DATA to their folder.")


def pytest_sessionfinish(session):
    """Under the simulator, a kernel that no test launched fails the run."""
    if os.environ.get("CTPREP_COVER_KERNELS"):
        from ctprep.kernels.backend.vocabulary import KERNELS

        launched = {body for body, _ in sys.modules["cupy"].cuda.launched.values()}
        if missed := [body.__name__ for body in KERNELS if body not in launched]:
            print(f"\nnever launched on CUDA: {missed}")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def inline(monkeypatch):
    """Run cases in this process, without Dask: quicker, and patches reach them."""
    from ctprep.engine.task import in_process
    from ctprep.jobs.executors.runner import Runner

    def here(runner, work, items, *_):
        return ((item, in_process(runner._settings, work, item, runner.display.once)) for item in items)

    monkeypatch.setattr(Runner, "map", here)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def chromium():
    from helpers import needs

    playwright, browser = needs("playwright.sync_api"), shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=browser)


@pytest.fixture
def visit(chromium, tmp_path_factory):
    """Open a file in headless Chromium. A script error, a dialog or a request to elsewhere fails the test."""
    trouble, own = [], ("data:", tmp_path_factory.getbasetemp().as_uri())
    page = chromium.new_page(viewport={"width": 1400, "height": 900})
    page.on("pageerror", trouble.append)
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda r: r.is_navigation_request() or r.url.startswith(own) or trouble.append(r.url))
    yield lambda path: (page.goto(path.as_uri()), page)[1]
    assert not trouble
