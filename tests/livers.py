"""A small liver phantom, in NIfTI's axis order, and ways to save and run it."""

import numpy as np
from ctprep import jobs
from helpers import save

AFFINE = np.array([[-0.9, 0, 0, 21.0], [0, 1.1, 0, -30.5], [0, 0, 1.4, 7.0], [0, 0, 0, 1]])
SHAPE = (60, 36, 22)


def phantom():
    """Two lesions and a speck; a portal vein with a gap; a hepatic vein whose gap lies in the larger lesion."""
    masks = {name: np.zeros(SHAPE, bool) for name in ("liver", "tumor", "portal", "hepatic")}
    masks["liver"][2:58, 2:34, 2:20] = True
    masks["portal"][5:55, 6:9, 5:8] = masks["hepatic"][5:55, 24:27, 12:15] = True
    masks["portal"][20:23] = masks["hepatic"][30:33] = False
    masks["tumor"][30:33, 21:30, 10:17] = masks["tumor"][19:23, 13:16, 5:7] = masks["tumor"][50, 16, 16] = True
    return masks


def as_map(masks):
    return np.max([mask * value for value, mask in enumerate(masks.values(), 1)], axis=0).astype(np.uint8)


def write(folder, masks, affine=AFFINE):
    for name, mask in masks.items():
        save(folder / f"{name}.nii.gz", mask.astype(np.uint8), affine)


def scan(masks):
    return (np.where(masks["liver"], 60, -1000) + np.random.default_rng(0).normal(0, 20, SHAPE)).astype(np.int16)


def liver(source, out, **options):
    return jobs.liver(source, out, **{"progress": False, "device": "cpu", **options})


def measured(source, out, **options):
    """The one case, and its execution record."""
    cohort = liver(source, out, **options)
    assert [o.reason for o in cohort.outcomes] == [""]
    return cohort[0], cohort[0].records["execution"]
