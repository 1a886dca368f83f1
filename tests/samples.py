"""Small made-up inputs, under the names that the docs' examples use."""

import shutil

import anatomy
import dicoms
import livers
import numpy as np
import SimpleITK as sitk
from ctprep import jobs
from ctprep.engine.volumes.phantoms import write_cohort
from helpers import prepare, save

RESULTS = {"prepared": "prepare", "measured": "liver", "planned": "plan"}
"""The folders that `write_results` makes, and the job that makes each."""


def write_study(folder, passes):
    """A DICOM study with one series for each description and SimpleITK image of `passes`."""
    for number, (description, image) in enumerate(passes.items(), 2):
        hu, (dx, dy, dz) = sitk.GetArrayFromImage(image), image.GetSpacing()
        tags = {"SeriesDescription": description, "SeriesNumber": number, "SliceThickness": dz}
        slices = dicoms.series((dz,) * (len(hu) - 1), hu.shape[1:], (dy, dx), origin=image.GetOrigin(), **tags)
        for d, plane in zip(slices, hu, strict=True):
            dicoms.put(d, plane)
        dicoms.write(folder / description, slices)


def write_scans(root):
    """For `prepare`."""
    write_cohort(root / "scans")
    for copy in ("external", "moved/scans"):
        shutil.copytree(root / "scans", root / copy)


def write_masks(root):
    """For `liver`: masks by name, and label maps."""
    masks = livers.phantom()
    masks["tumor"][:], masks["tumor"][49:53, 14:18, 9:13] = False, True
    affine = livers.AFFINE @ np.diag([2, 2, 2, 1])
    livers.write(root / "masks/liver_31", masks, affine)
    save(root / "labelsTr/liver_31.nii.gz", livers.as_map(masks), affine)


def write_pairs(root):
    """For `register`."""
    image, labels = anatomy.patient()
    motion = anatomy.rigid(image, (2, -1, 3), (4, -6, 5))
    later = anatomy.moved(image, motion, noise=10)
    files = {"baseline": image, "template": image, "later": later, "later_liver": anatomy.moved(labels == 1, motion)}
    for name, volume in (files | {"cohort/a": later, "cohort/b": anatomy.patient(1)[0]}).items():
        anatomy.write(root / f"{name}.nii.gz", volume)
    write_study(root / "study", {"portal venous": image, "arterial": later})
    shutil.copytree(root / "study", root / "export")
    (root / "pairs.csv").write_text("fixed,moving\nbaseline.nii.gz,later.nii.gz\n")


def write_inputs(root):
    for write in (write_scans, write_masks, write_pairs):
        write(root)


def write_results(root):
    """What earlier commands would have left: examples may start from these."""
    prepare(root / "scans", root / "prepared", task="abdomen")
    jobs.export(root / "prepared", root / "exported", progress=False)
    (root / "exported/labels").rename(root / "predicted")
    shutil.rmtree(root / "exported")
    livers.liver(root / "masks", root / "measured")
    jobs.plan(root / "measured", root / "planned", progress=False, device="cpu")
