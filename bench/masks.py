"""Distances, components and skeletons of real masks. Peers get their input in their own form, and every core."""

import cc3d
import edt
import numpy as np
import SimpleITK as sitk
from ctprep.kernels import connected_components, distance_transform, skeletonize
from skimage import morphology

from . import data
from .measure import CORES, call, row


def masks():
    """A vessel tree, a whole liver, and the speckle that a threshold leaves in a contrast scan."""
    for kind, name in (("sparse", "vessel"), ("dense", "liver")):
        image = sitk.ReadImage(data.SHARED / "masks" / "msd_liver_vessel" / "305" / f"{name}.nii.gz")
        yield kind, sitk.GetArrayFromImage(image) > 0, image.GetSpacing()[::-1]
    image = sitk.ReadImage(data.case("liver")[0])
    yield "noisy", sitk.GetArrayFromImage(image) > 100, image.GetSpacing()[::-1]


def as_image(mask, spacing):
    image = sitk.GetImageFromArray(mask.view(np.uint8))
    image.SetSpacing(spacing[::-1])
    return image


def distances(work, mask, spacing):
    zeros = as_image(~mask, spacing)
    peers = {
        "SimpleITK Maurer": call(lambda: sitk.SignedMaurerDistanceMap(zeros, False, False, True), 0),
        "edt": call(lambda: edt.edt(mask, spacing, parallel=CORES), 0),
    }
    row(work, call(lambda: distance_transform(mask, spacing), 0.5), peers, 5)


def compare(kind, mask, spacing, works=("distance", "components", "skeleton")):
    if "distance" in works:
        distances(f"Distance to a {kind} mask", ~mask, spacing)
        distances(f"Distance within a {kind} mask", mask, spacing)
    if "components" in works:
        peers = {"cc3d": call(lambda: cc3d.connected_components(mask, connectivity=26), 0.5)}
        row(f"Components, {kind}", call(lambda: connected_components(mask), 0.5), peers, 2)
    if "skeleton" in works:
        peers = {"scikit-image": call(lambda: morphology.skeletonize(mask), 0)}
        row(f"Skeleton, {kind}", call(lambda: skeletonize(mask), 0.5), peers, 10)


def run():
    for case in masks():
        compare(*case)
