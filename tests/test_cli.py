"""The command line and real Dask clusters."""

import ipaddress
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from ctprep.jobs.executors.resources import Resources
from ctprep.jobs.executors.runner import Runner, WorkerDied
from ctprep.jobs.progress import Display
from helpers import add_case, ctprep, table, wait_for

ROOT = Path(__file__).parents[1]


def test_demo_status_export(tmp_path):
    result = ctprep("demo", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "6 complete" in result.stdout
    assert "cases/s" in result.stderr
    assert "abdomen_soft_tissue" in ctprep("status", tmp_path / "ctprep-demo").stdout
    assert "6 kept from an earlier run" in ctprep("demo", cwd=tmp_path).stdout
    assert ctprep("export", tmp_path / "ctprep-demo", tmp_path / "x", "--format", "nifti").returncode == 0
    assert len(list((tmp_path / "x").glob("*/*.nii.gz"))) == 12


def test_quarantine_is_explained_and_exits_3(source, out):
    add_case(source, "good")
    add_case(source, "bad")[0].write_bytes(b"")
    before = sorted(source.parent.rglob("*"))
    forecast = json.loads(ctprep("inspect", source, "--json").stdout)
    assert sorted(source.parent.rglob("*")) == before
    assert (forecast["spacing"], "not a NIfTI" in forecast["cases"][0]["reason"]) == (1.4, True)
    result = ctprep("prepare", source, out, "--workers", 2, "--memory-limit", "2GB")
    assert result.returncode == 3
    assert "bad: imagesTr/bad.nii.gz: it is not a NIfTI file. Copy or export" in result.stdout
    assert "1.4 mm" in result.stdout
    assert list(table(out / "cases.csv")[0])[:3] == ["case", "state", "reason"]


@pytest.mark.parametrize(
    "options",
    [("--spacing", "nan"), ("--task", "knee"), ("--workers", "0"), ("--memory-limit", "4"), ("--device", "cuda")],
)
def test_bad_usage_exits_2_and_writes_nothing(source, out, options):
    add_case(source, "c")
    result = ctprep("prepare", source, out, *options, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, out.exists(), "Traceback" in result.stderr) == (2, False, False)
    assert options[0].strip("-") in result.stderr


def test_help_imports_nothing_heavy():
    code = """if True:
        import sys
        from ctprep.jobs.cli import _COMMANDS, app
        app(["--help"], standalone_mode=False)
        import ctprep.jobs.arguments
        assert "pydantic" not in sys.modules  # typer itself loads it for a single command
        for name in _COMMANDS:
            app([name, "--help"], standalone_mode=False)
        assert not {"numpy", "numba", "dask"} & set(sys.modules)
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, "--min-remnant" in result.stdout) == (0, True), result.stderr


def test_a_script_needs_no_main_guard_and_loads_no_pandas_for_dask(source, out, tmp_path):
    add_case(source, "a")
    add_case(source, "b")
    script = tmp_path / "script.py"
    job = f"ctprep.jobs.prepare({str(source)!r}, {str(out)!r})"
    script.write_text(f"import sys, ctprep.jobs\nprint(len({job}), 'pandas' in sys.modules)\n")
    assert subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120).stdout == "2 False\n"


def listening(processes):
    addresses = []
    for process in processes:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # either, if it is dying
            addresses += [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"]
    return addresses


def test_the_cluster_listens_on_loopback_only_and_outlives_a_crash():
    def work(number):
        return os._exit(9) if number == 2 else number * 10

    with Runner(Resources(workers=2), Display(False)) as runner:
        results = dict(runner.map(work, range(8)))
        workers = wait_for(lambda: listening(psutil.Process().children(recursive=True)))
        own = listening([psutil.Process()])
    assert isinstance(results.pop(2), WorkerDied)
    assert results == {n: n * 10 for n in range(8) if n != 2}
    assert own
    assert all(ipaddress.ip_address(address).is_loopback for address in own + workers)


def test_a_wheel_runs_outside_the_checkout_and_caches_its_kernels(tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info"))
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--no-build-isolation"]
    subprocess.run([*install, "--target", site, project], check=True)
    environment = os.environ | {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    code = f"import ctprep.jobs.cli as cli; assert cli.__file__.startswith({str(site)!r}); cli.main()"
    for name, compiles in (("first", True), ("second", False)):
        command = [sys.executable, "-c", code, "demo", name]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert ("Compiling kernels" in result.stderr) == compiles
    assert list((tmp_path / "cache").glob("ctprep/cpu/*"))


def test_bench_reports_a_sample_and_keeps_nothing(source, tmp_path):
    for n in range(7):
        add_case(source, f"c{n}")
    (tmp_path / "scratch").mkdir()
    speed = json.loads(ctprep("bench", source, "--cases", 3, "--scratch", tmp_path / "scratch", "--json").stdout)
    assert (speed["cases"], list((tmp_path / "scratch").iterdir())) == (3, [])
    assert speed["voxels_per_second"] * 3600 / speed["cases_per_hour"] == pytest.approx(36 * 30 * 16)
    assert {"survey", "load", "execute", "verify", speed["bottleneck"]} <= set(speed["stage_seconds"])
