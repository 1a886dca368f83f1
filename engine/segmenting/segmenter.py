"""The `Segmenter` protocol, and running one on a scan."""

import gc
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from ...storage.cases import MaskVolume
from ...storage.errors import CaseError, UsageError
from ...storage.formats import nifti
from ...storage.grid import Array, Box
from ...storage.volume import Volume
from ..hardware import CASE_RESOURCES, Hardware
from ..volumes.masks import align
from .model_process import call_apart

MODEL_BYTES = 8 * 10**9
"""An estimate of a model's memory. It limits how many run at once, and never causes a case to be refused."""

Maps = list[tuple[Path, Mapping[int, str]]]
"""Label map files, each with the structure of every value that is wanted."""


class Segmenter(Protocol):
    """A model that makes label maps from a NIfTI scan."""

    @property
    def name(self) -> str: ...

    def fetch(self, scratch: Path) -> str:
        """Download the weights if they are missing, and return what identifies the model."""
        ...

    def predict(self, scan: Path, folder: Path) -> Maps:
        """Segment a NIfTI file into `folder`, on the GPU if torch sees one.

        It is called in a process of its own, which is kept for the next scan."""
        ...


def require_packages(name: str, extra: str, *modules: str) -> None:
    """Raise UsageError, naming the extra to install, unless the modules are installed."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise UsageError(f"--segmenter {name} needs {', '.join(missing)}. Install ctprep's '{extra}' extra.")


@dataclass(frozen=True)
class Model:
    """A segmenter whose weights are in place."""

    segmenter: Segmenter
    identity: str
    may_use_gpu: bool = False
    """Whether it takes a GPU that torch sees, even if the measurements run on the CPU."""

    @staticmethod
    def fetched(segmenter: Segmenter, may_use_gpu: bool) -> "Model":
        with tempfile.TemporaryDirectory() as scratch:
            try:
                return Model(segmenter, segmenter.fetch(Path(scratch)), may_use_gpu)
            except ChildProcessError as error:
                remedy = "Check the network, or put them in place as docs/review.md describes."
                raise UsageError(f"The weights of {segmenter.name} could not be fetched ({error}). {remedy}") from None

    def segment(
        self, image: Volume, subject: str, hardware: Hardware, notes: list[str]
    ) -> Iterator[tuple[Box, Array, Mapping[int, str]]]:
        """Run the model. Yields each label map as its box on the image, its voxels, and the structure of each value."""
        resources, on_gpu = CASE_RESOURCES.get(), hardware.device.is_gpu
        resources.reserve(MODEL_BYTES, resources.device_memory or 0)
        if home := resources.scratch():
            home.mkdir(parents=True)
        environment = {"OMP_NUM_THREADS": str(hardware.threads)}
        environment |= {} if on_gpu or self.may_use_gpu else {"CUDA_VISIBLE_DEVICES": ""}
        with tempfile.TemporaryDirectory(dir=home) as scratch:
            folder = Path(scratch)
            nifti.write_volume(folder / "scan.nii.gz", image, hardware.threads)
            try:
                predict = partial(_predict, self.segmenter, folder, on_gpu)
                maps, used_gpu = call_apart(predict, folder, environment, f"{self.segmenter} {self.identity}")
            except ChildProcessError as error:
                remedy = "Check that the model has the packages and the memory that it needs, or supply the masks."
                raise CaseError(subject, f"{self.segmenter.name} failed on it ({error})", remedy) from None
            where = "a GPU" if used_gpu else "the CPU, since torch sees no GPU" if self.may_use_gpu else "the CPU"
            notes.append(f"its masks are model-labelled, by {self.segmenter.name} on {where}")
            for path, structures in maps:
                made = f"{self.segmenter.name}'s result for {subject}"
                try:
                    mask = MaskVolume(made, None, nifti.read_volume(path, made, "labels", {}))
                    yield *align(mask, image.grid, []), structures
                except CaseError as error:
                    raise replace(error, remedy="Make the model save one label map, on its input's grid.") from None


def _predict(segmenter: Segmenter, folder: Path, on_gpu: bool) -> tuple[Maps, bool]:
    """The label maps, and whether a GPU made them."""
    import torch

    if on_gpu and not torch.cuda.is_available():
        raise RuntimeError("this torch cannot use the GPU. Install a CUDA build of it, or use --device cpu")
    (folder / "maps").mkdir()
    maps = segmenter.predict(folder / "scan.nii.gz", folder / "maps")
    gc.collect()
    torch.cuda.empty_cache()
    return maps, torch.cuda.is_available()
