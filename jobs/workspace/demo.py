"""Fill a workspace with generated livers, measured and planned."""

from pathlib import Path
from typing import Any

from ...engine.liver.phantoms import liver_phantom
from ...storage.errors import UsageError
from ...storage.volume import Volume
from ..api import liver, plan
from .folders import Workspace
from .uploads import Uploads

_NAMES = ("phantom_1", "phantom_2", "phantom_3")


def make_demo(folder: Path, **options: Any) -> None:
    """Run it again to resume. What a user has saved there stays. `options` are those of both jobs."""
    folder.mkdir(parents=True, exist_ok=True)
    uploads = Uploads(workspace := Workspace(folder))
    if not workspace.takes_uploads or (uploads.manifest.exists() and not (uploads.folder / _NAMES[0]).exists()):
        raise UsageError(f"{folder} holds a real cohort. Choose another folder for the demo.")
    for seed, name in enumerate(_NAMES, 1):
        if not (uploads.folder / name).exists():
            grid, image, masks = liver_phantom(seed)
            uploads.add(name, Volume(image, grid), masks)
    if workspace.plans is None:
        liver(uploads.manifest, workspace.results_folder, **options)
        plan(workspace.results_folder, workspace.plans_folder, **options)
