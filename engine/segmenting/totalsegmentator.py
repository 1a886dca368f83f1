"""Segment with the three liver tasks of TotalSegmentator that need no licence."""

import os
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from .model_process import call_apart
from .segmenter import Maps, require_packages
from .weights import weights_kept

TOTALSEGMENTATOR = "totalsegmentator"
_TASKS = {
    "total": {"liver": "liver", "portal_vein_and_splenic_vein": "portal"},
    "liver_lesions": {"liver_lesions": "tumor"},
    "liver_vessels": {"liver_vessels": "vessel"},
}
_WEIGHTS = (291, 292, 293, 294, 295, 297, 298, 591, 8)
"""The IDs of the weights that those tasks use. They are downloaded once, before the workers start."""


@dataclass(frozen=True)
class TotalSegmentator:
    name: str = TOTALSEGMENTATOR

    def __post_init__(self) -> None:
        require_packages(self.name, self.name, TOTALSEGMENTATOR)

    def fetch(self, scratch: Path) -> str:
        call_apart(_download, scratch, {})
        return version(TOTALSEGMENTATOR)

    def predict(self, scan: Path, folder: Path) -> Maps:
        """Each call gets a private configuration folder, with usage statistics turned off."""
        import torch
        import totalsegmentator.config as config  # pyright: ignore[reportMissingImports]

        weights = Path(config.get_weights_dir())
        os.environ.update(TOTALSEG_WEIGHTS_PATH=str(weights), TOTALSEG_HOME_DIR=str(folder))
        config.setup_totalseg()
        config.set_config_key("send_usage_stats", False)
        from totalsegmentator.map_to_binary import class_map  # pyright: ignore[reportMissingImports]
        from totalsegmentator.python_api import totalsegmentator as run  # pyright: ignore[reportMissingImports]

        maps, device = Maps(), "gpu" if torch.cuda.is_available() else "cpu"
        for task, wanted in _TASKS.items():
            path, subset = folder / f"{task}.nii.gz", list(wanted) if task == "total" else None
            with weights_kept(weights):
                run(scan, path, ml=True, task=task, roi_subset=subset, device=device, nr_thr_saving=1, quiet=True)
            values = {name: value for value, name in class_map[task].items()}
            maps.append((path, {values[name]: structure for name, structure in wanted.items()}))
        return maps


def _download() -> None:
    from totalsegmentator.libs import download_pretrained_weights  # pyright: ignore[reportMissingImports]

    for task in _WEIGHTS:
        download_pretrained_weights(task)
