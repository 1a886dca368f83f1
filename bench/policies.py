"""Prepare under each policy, train a small U-Net for the liver, and compare Dice on the source grids.

Four scans have a liver mask. That exercises the comparison, and is far too few to rank policies.
Set CTPREP_LLM_URL and CTPREP_LLM_MODEL to include the language model.
"""

import os
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import SimpleITK as sitk
import torch
from ctprep import jobs
from monai.data import DataLoader
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

from . import data
from .measure import CORES, figure

STEPS, PATCH, DRAWS, SEED = 150, (24, 64, 64), 2000, 0
FOLDS = (("liver_31", "totalsegmentator"), ("liver_45", "siemens"))


def scans(folder):
    """Each scan's image, and its liver as 0 and 1."""
    small, total = data.SHARED / "nifti/msd_liver_small", data.SHARED / "nifti/totalsegmentator"
    siemens = data.dicom("siemens_jpeg2000")
    sitk.WriteImage(sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(siemens / "ct")), folder / "ct.nii.gz")
    found = {
        name: (*(small / f"{role}Tr/{name}.nii.gz" for role in ("images", "labels")), (1, 2))
        for name in ("liver_31", "liver_45")
    }
    found["totalsegmentator"] = (total / "example_ct_sm.nii.gz", total / "example_seg.nii.gz", (5,))
    found["siemens"] = (folder / "ct.nii.gz", siemens / "reference/example_seg_dicom.nii.gz", (5,))
    for name, (_, path, values) in found.items():
        mask = nib.load(path)
        nib.save(
            nib.Nifti1Image(np.isin(mask.dataobj, values).astype(np.uint8), mask.affine), folder / f"{name}.nii.gz"
        )
    return {name: (image, folder / f"{name}.nii.gz") for name, (image, _, _) in found.items()}


def train(cohort):
    torch.manual_seed(SEED)
    network, loss = UNet(3, 1, 1, (8, 16, 32, 64), (2, 2, 2), num_res_units=1), DiceCELoss(sigmoid=True, batch=True)
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)
    for batch in DataLoader(jobs.PatchDataset(cohort, size=PATCH, foreground=0.5, per_case=STEPS), 2, shuffle=True):
        optimiser.zero_grad()
        loss(network(batch["image"].as_tensor()), batch["label"].as_tensor().float()).backward()
        optimiser.step()
    return network.eval()


def score(cohort, found):
    network, predicted = train(cohort), cohort.path.with_suffix(".predicted")
    predicted.mkdir()
    for sample in jobs.CaseDataset(cohort, "test"):
        with torch.no_grad():
            mask = sliding_window_inference(sample["image"].as_tensor()[None], PATCH, 4, network)[0, 0] > 0
        nib.save(
            nib.Nifti1Image(mask.numpy().astype(np.uint8), sample["affine"].numpy()),
            predicted / f"{sample['case']}.nii.gz",
        )
    for name, path in jobs.restore(
        cohort.path, predicted, cohort.path.with_suffix(".back"), progress=False
    ).files.items():
        a, b = (np.asarray(nib.as_closest_canonical(nib.load(file)).dataobj) > 0 for file in (path, found[name][1]))
        yield 2 * np.count_nonzero(a & b) / (np.count_nonzero(a) + np.count_nonzero(b))


def run():
    torch.set_num_threads(CORES)
    policies = {name: {} for name in ("fixed", "expert", "statistical", "auto")}
    if "CTPREP_LLM_URL" in os.environ:
        policies["llm"] = {"llm_url": os.environ["CTPREP_LLM_URL"], "llm_model": os.environ["CTPREP_LLM_MODEL"]}
    with tempfile.TemporaryDirectory() as name:
        folder, dice, trained = Path(name), {}, {}
        found = scans(folder)
        for n, held_out in enumerate(FOLDS):
            rows = (f"{case},{a},{b},{'test' if case in held_out else 'train'}" for case, (a, b) in found.items())
            (folder / f"{n}.csv").write_text("\n".join(["case,image,label,split", *rows]))
        for policy, extra in policies.items():
            options = {"task": "abdomen", "policy": policy, "progress": False, **extra}
            cohorts = [jobs.prepare(folder / f"{n}.csv", folder / f"{policy}{n}", **options) for n in range(len(FOLDS))]
            plan = "; ".join(f"{c.recipe['spacing']} mm {c.recipe['intensity']}" for c in cohorts)
            if (twin := trained.setdefault(repr([c.recipe for c in cohorts]), policy)) != policy:
                figure(f"Policy {policy} ({plan})", f"the same plan as {twin}")
                continue
            dice[policy] = np.array([value for cohort in cohorts for value in score(cohort, found)])
            gains = np.random.default_rng(SEED).choice(dice[policy] - dice["fixed"], (DRAWS, len(found))).mean(axis=1)
            low, high = np.percentile(gains, [2.5, 97.5])
            figure(
                f"Policy {policy} ({plan})",
                f"Dice {dice[policy].mean():.3f}; over fixed {low:+.3f} to {high:+.3f} (95%)",
            )
