"""Test inputs are written by nibabel and outputs read by zarr-python, so that our own I/O is never its own judge."""

import csv
import hashlib
import importlib
import os
import re
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import nibabel as nib
import numpy as np
import psutil
import pytest
import zarr
from ctprep import jobs
from scipy import ndimage

SHARED = Path(os.environ.get("CTPREP_DATA", Path(__file__).parents[2] / "shared" / "data"))
needs_shared = pytest.mark.real_data

AFFINE = np.array([[0.9, 0, 0, -11.3], [0, 1.2, 0, 7.1], [0, 0, 2.6, 40.7], [0, 0, 0, 1]])
PLAIN = {"spacing": 1.5, "intensity": "hu", "crop": False}


def shared_study(name):
    """The folder of a real DICOM study. It is unpacked once for all test processes, so nothing may change it."""
    folder = Path(tempfile.gettempdir(), f"ctprep-tests-{os.getuid()}")
    if not (folder / name).exists():
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as own, tarfile.open(SHARED / "dicom" / f"{name}.tar.xz") as file:
            file.extractall(own, filter="data")
            with suppress(OSError):  # another process was quicker
                os.rename(Path(own, name), folder / name)
    return folder / name


def scan(seed=0, shape=(36, 30, 16)):
    """A noisy, lopsided body in air with three labels, in NIfTI's axis order."""
    rng = np.random.default_rng(seed)
    x, y, z = (np.linspace(-1, 1, n)[axis] for n, axis in zip(shape, np.indices(shape), strict=True))
    image = np.where((x / 0.75) ** 2 + ((y - 0.1) / 0.7) ** 2 < 1, 40 + 150 * x + 90 * y + 60 * z, -1000)
    labels = np.zeros(shape, np.uint8)
    for value, (cx, cy, cz, radius) in enumerate([(-0.2, 0, 0, 0.45), (0.4, 0.3, 0.4, 0.25), (-0.2, 0.1, 0.1, 0.2)], 1):
        labels[(x - cx) ** 2 + (y - cy) ** 2 + (z - cz) ** 2 < radius**2] = value
    return (image + 70 * labels + rng.normal(0, 25, shape)).astype(np.int16), labels


def save(path, array, affine=AFFINE, **fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, affine), path)
    if fields:
        patch_header(path, **fields)
    return path


def patch_header(path, **fields):
    """Set header fields as they are given; nibabel would mend some of them."""
    with nib.openers.ImageOpener(path) as file:
        data = file.read()
    header = nib.Nifti1Header(data[:348], check=False)
    for name, value in fields.items():
        header[name] = value
    with nib.openers.ImageOpener(path, "wb") as file:
        file.write(header.binaryblock + data[348:])


def add_case(root, name, image=None, labels=None, affine=AFFINE, split="Tr", seed=0):
    made = scan(seed)
    image, labels = made[0] if image is None else image, made[1] if labels is None else labels
    return (
        save(root / f"images{split}" / f"{name}.nii.gz", image, affine),
        save(root / f"labels{split}" / f"{name}.nii.gz", labels, affine),
    )


def prepare(source, out, **options):
    return jobs.prepare(source, out, **{"progress": False, "device": "cpu", **options})


def stored(out, case):
    """A case's image, labels and affine."""
    group = zarr.open_group(out / "cases" / f"{case}.ome.zarr", mode="r")
    labels = group["labels/segmentation/0"][:] if "labels" in group else None
    return group["0"][:], labels, np.array(group.attrs["ctprep"]["affine"])


def source_coordinates(shape, affine, source_affine):
    """Where each stored voxel lies in a NIfTI array with the given RAS affine."""
    matrix = np.linalg.inv(source_affine) @ np.diag([-1, -1, 1, 1]) @ affine
    return np.einsum("ij,jzyx->izyx", matrix[:3, :3], np.indices(shape)) + matrix[:3, 3, None, None, None]


def assert_true_to(out, case, image, source_affine=AFFINE, atol=0.05):
    result, _, affine = stored(out, case)
    at = source_coordinates(result.shape, affine, source_affine)
    np.testing.assert_allclose(result, ndimage.map_coordinates(image, at, float, order=1, mode="nearest"), atol=atol)


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def ctprep(*args, **options):
    command = [Path(sys.executable).with_name("ctprep"), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


@contextmanager
def session(command, **options):
    """A process in a session of its own, so that its family can be found and signalled. None outlives the block."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # if ignored here, it would be there too
    try:
        process = subprocess.Popen(command, start_new_session=True, **options)
    finally:
        signal.signal(signal.SIGINT, inherited)
    with process:
        try:
            yield process
        finally:
            while members := family(process):
                for member in members:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def start(*args, **options):
    """The command, as a session."""
    command = [Path(sys.executable).with_name("ctprep"), *map(str, args)]
    return session(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def family(process):
    """The live processes of its session."""
    found = []
    for other in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(other.pid) == process.pid and is_alive(other):
                found.append(other)
    return found


@contextmanager
def reserved_port():
    """Bound but not listening: the system gives it to nobody else, and a daemon that names it can still have it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def peak_of(*args):
    """Run the command to success, and return the most memory that any one of its processes had."""
    peak = 0
    with start(*args) as process:
        while process.poll() is None:
            for member in family(process):
                with suppress(OSError, TypeError):
                    status = Path(f"/proc/{member.pid}/status").read_text()
                    peak = max(peak, 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]))
            time.sleep(0.05)
        assert process.returncode == 0, process.stdout.read()
    return peak


def contents(out):
    """The bytes of every stored file but the records, which hold times."""
    files = (file for file in (out / "cases").rglob("*") if file.is_file() and file.parent.name != "records")
    return {str(file.relative_to(out)): hashlib.sha1(file.read_bytes()).hexdigest() for file in files}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


_FAULTS = """
import itertools, os, pathlib, time
from ctprep.storage.cases import ImageFile

task = [os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_NAME", "ARRAY_TASK_ID", "RESTART_COUNT")]

def read(self, *args, real=ImageFile.read, reads=itertools.count()):
    pathlib.Path(__file__).with_name("reading").touch()
    if task == [os.environ.get("STALLED_STEP"), "0", "0"] and next(reads):
        time.sleep(1000)
    if "crash" in self.path.name:
        os.kill(os.getpid(), 9)
    if "hang" in self.path.name:
        time.sleep(1000)
    if "spin" in self.path.name:
        sum(range(10**13))  # never lets go of the GIL
    time.sleep(float(os.environ.get("READ_SECONDS", 0)))
    return real(self, *args)

ImageFile.read = read
"""


def faulty(folder, **variables):
    """An environment in which scans named crash, hang or spin do that when read, and others take READ_SECONDS.

    The first task of the Slurm job STALLED_STEP hangs after one scan, until it is requeued.
    The file `faults/reading` appears in the folder once a read has begun.
    """
    (folder / "faults").mkdir(exist_ok=True)
    (folder / "faults/sitecustomize.py").write_text(_FAULTS)
    path = os.pathsep.join(filter(None, [str(folder / "faults"), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path} | {name: str(value) for name, value in variables.items()}


def needs(module):
    """An optional package. Where it is missing a test skips, except in CI."""
    return importlib.import_module(module) if os.environ.get("CI") else pytest.importorskip(module)
