"""What --device auto picks, and what a GPU that cannot be used is met with."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from ctprep import jobs
from ctprep.engine.gpu import choice
from ctprep.storage.cases import Case, ImageFile
from helpers import add_case, ctprep, prepare


def cases(count, ending=".nii.gz"):
    return [Case(str(n), (ImageFile(Path(f"{n}{ending}"), "scan"),)) for n in range(count)]


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(choice, "has_gpu_libraries", lambda: True)
    monkeypatch.setattr(choice, "require_gpu", lambda: None)


def test_auto_says_why_it_stays_on_the_cpu(gpu, inline, source, out, monkeypatch):
    monkeypatch.setattr(choice, "MEASURED_WINS", ())
    add_case(source, "a")
    cohort = prepare(source, out, device="auto", progress=(events := []).append)
    assert cohort[0].records["execution"]["device"] == "cpu"
    said = [event.text for event in events if isinstance(event, jobs.Message)]
    assert any("no GPU has been measured to be faster for prepare on 1 .nii.gz case beside" in text for text in said)


def test_auto_takes_the_gpu_only_within_a_measured_win(gpu, monkeypatch):
    monkeypatch.setattr(choice, "MEASURED_WINS", (choice.Win("prepare", ".nii.gz", 50, 16, "a card"),))
    device, reason = choice.choose_device("prepare", cases(50), lambda: 16)
    assert (device, "a card was measured to be faster" in reason) == ("cuda", True)
    for job, cohort, cores in (
        ("prepare", cases(49), 16),
        ("prepare", cases(50), 17),
        ("prepare", cases(50), None),
        ("prepare", cases(40) + cases(60, ".nrrd"), 4),
        ("liver", cases(50), 4),
    ):
        assert choice.choose_device(job, cohort, cores and cores.__int__)[0] == "cpu"


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        ("cupy", "CuPy cannot be imported (a library is missing)"),
        ("dask_cuda", "Dask-CUDA cannot be imported (a library is missing)"),
        ("", "CUDA finds no GPU or no driver (cudaErrorNoDevice"),
    ],
)
def test_a_broken_install_gives_one_message(source, out, tmp_path, broken, message):
    for name in "ab":
        add_case(source, name)
    (tmp_path / f"{broken}.py").write_text("raise ImportError('\\n=====\\na library is missing\\nand many more lines')")
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).with_name("stand_in"))])
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "0" if broken else ""}
    result = ctprep("prepare", source, out, "--device", "cuda", env=environment)
    assert (result.returncode, out.exists(), len(result.stderr.strip().splitlines())) == (2, False, 1), result.stderr
    assert message in result.stderr and ".[cu13]" in result.stderr


def test_a_kernel_in_the_cache_is_loaded_without_numba(tmp_path):
    pytest.importorskip("numba_cuda")
    code = """
import sys, types
from ctprep.kernels.backend import cuda
from ctprep.kernels.masks.bits import _unpack
if sys.argv[1] == "cold":
    from ctprep.kernels.backend import ptx
    ptx.cuda.dispatcher.get_current_device = lambda: types.SimpleNamespace(compute_capability=(8, 6))
name, code = cuda.machine_code(_unpack, ("L::", "B::"), "86")
print("numba" in sys.modules, name.encode() in code, len(code))
"""
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).with_name("stand_in")),
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    cold, warm = (
        subprocess.check_output([sys.executable, "-c", code, s], env=environment).split() for s in ("cold", "warm")
    )
    assert (cold[:2], warm) == ([b"True", b"True"], [b"False", *cold[1:]])
