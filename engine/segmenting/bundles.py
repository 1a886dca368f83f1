"""A MONAI bundle, run by its own inference configuration."""

import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...storage.cases import volume_stem
from ...storage.errors import UsageError
from ...storage.files import Fingerprint, read_json
from .model_process import call_apart
from .segmenter import Maps, require_packages
from .weights import weights_kept

VISTA3D, _VISTA3D_VERSION = "vista3d", "0.5.9"
_CONFIGS = ("inference.json", "inference.yaml", "inference.yml")
_VISTA3D_CLASSES = {1: "liver", 17: "portal", 25: "hepatic", 26: "tumor"}
_networks: dict[Path, object] = {}
"""The network of each bundle that has run in this process. The rest is built anew: a data set may cache its scan."""


@dataclass(frozen=True)
class Bundle:
    """A `Segmenter` for a MONAI bundle in the folder `root`."""

    name: str
    root: Path
    structures: Mapping[int, str]
    """The structure that each wanted value of its label map stands for."""
    version: str | None = None
    """The version to download if the folder is missing."""

    @staticmethod
    def vista3d() -> "Bundle":
        require_packages(VISTA3D, "monai", "monai", "ignite", "einops", "huggingface_hub")
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ctprep"
        return Bundle(VISTA3D, cache / f"{VISTA3D}-{_VISTA3D_VERSION}", _VISTA3D_CLASSES, _VISTA3D_VERSION)

    @staticmethod
    def at(root: Path, structure_of: Callable[[str], str | None]) -> "Bundle":
        """The user's own bundle. `structure_of` gives the wanted structure for a class's name, or None."""
        if not _config(root) or not any(root.glob("models/*.*")):
            raise UsageError(f"{root} is no MONAI bundle: it needs configs/inference.json, and weights in models/.")
        try:
            outputs = read_json(root / "configs" / "metadata.json")["network_data_format"]["outputs"]
            names = (outputs.get("pred") or next(iter(outputs.values())))["channel_def"]
            structures = {int(value): found for value, name in names.items() if (found := structure_of(name))}
        except (OSError, ValueError, LookupError, TypeError, AttributeError, StopIteration):
            remedy = "List them under network_data_format, outputs, pred, channel_def."
            raise UsageError(f"{root / 'configs/metadata.json'} does not name the model's classes. {remedy}") from None
        if "liver" not in structures.values():
            raise UsageError(f"No class of {root} is called liver. Say which is with --labels liver=NAME.")
        require_packages(root.name, "monai", "monai", "ignite")
        return Bundle(root.name, root, structures)

    def fetch(self, scratch: Path) -> str:
        if self.version and not self.root.exists():
            call_apart(partial(_download, self.name, self.version, self.root), scratch, {})
        files = [file for part in ("configs/*", "models/*", "scripts/**/*.py") for file in self.root.glob(part)]
        return Fingerprint.of(sorted(filter(Path.is_file, files)), "", {}).digest

    def predict(self, scan: Path, folder: Path) -> Maps:
        from monai.bundle.workflows import ConfigWorkflow

        if str(self.root) not in sys.path:
            sys.path.insert(0, str(self.root))  # for its `scripts`
        places = {"bundle_root": str(self.root), "output_dir": str(folder)}
        workflow = ConfigWorkflow(str(_config(self.root)), workflow_type="infer", **places)
        parser = workflow.parser
        item: dict[str, object] = {parser.get("image_key", "image"): str(scan)}
        if "input_dict" in parser:  # it takes prompts. Of two classes for one structure, VISTA3D has trained the first
            item["label_prompt"] = sorted(
                {name: n for n, name in sorted(self.structures.items(), reverse=True)}.values()
            )
        parser["dataset#data"] = [item]
        workflow.run_id = "evaluating" if "evaluating" in parser and "run" not in parser else "run"
        if self.root in _networks:
            parser["network"] = _networks[self.root]
        with weights_kept(self.root / "models"):
            workflow.initialize()
            workflow.run()
            if "network" in parser:
                _networks[self.root] = parser.get_parsed_content("network")
            workflow.finalize()
        if len(saved := [file for file in folder.rglob("*.nii*") if volume_stem(file.name)]) != 1:
            raise ValueError(f"the bundle saved {len(saved)} NIfTI files in its output_dir, and should save one")
        return [(saved[0], self.structures)]


def _config(root: Path) -> Path | None:
    return next((path for name in _CONFIGS if (path := root / "configs" / name).is_file()), None)


def _download(name: str, version: str, root: Path) -> None:
    """Download into a temporary folder and rename it, so that concurrent runs never see half a bundle."""
    from monai.bundle import download  # pyright: ignore[reportPrivateImportUsage]

    root.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root.parent) as staging:
        download(name, version, staging, "monaihosting", progress=False)
        with suppress(OSError):
            Path(staging, name).rename(root)
    if not _config(root):
        raise FileNotFoundError("the download holds no bundle")
