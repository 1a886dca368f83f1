"""The resampling kernels, from each scan's own spacing to 1.5 mm. Peers get their input in their own form."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import SimpleITK as sitk
import torch
from ctprep.kernels import resample, resample_labels
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape

from . import data
from .measure import CORES, call, row


def on_every_core(function):
    """nnU-Net resamples a case on one core, so it runs one on each and is charged its share of the time."""
    with ThreadPoolExecutor(CORES) as pool:
        result = call(lambda: list(pool.map(lambda _: function(), range(CORES))))
    return replace(result, seconds=result.seconds / CORES, peak_bytes=result.peak_bytes // CORES)


def compare(name):
    image, labels = map(sitk.ReadImage, data.case(name))
    hu, classes = sitk.GetArrayFromImage(image), sitk.GetArrayFromImage(labels)
    extent = np.multiply(image.GetSize(), image.GetSpacing())
    size = np.rint(extent / 1.5).astype(int).tolist()
    shape, spacing = size[::-1], (extent / size).tolist()
    origin = image.TransformContinuousIndexToPhysicalPoint((np.divide(spacing, image.GetSpacing()) / 2 - 0.5).tolist())
    tensor, floats = torch.from_numpy(hu).float()[None, None], hu[None].astype(np.float32)

    def itk(source, method, pixel):
        grid = (origin, spacing, image.GetDirection())
        return call(lambda: sitk.Resample(source, size, sitk.Transform(), method, *grid, 0, pixel))

    peers = {
        "SimpleITK": itk(image, sitk.sitkLinear, sitk.sitkFloat32),
        "torch": call(lambda: torch.nn.functional.interpolate(tensor, shape, mode="trilinear")),
    }
    row(f"Linear resampling, {name}", call(lambda: resample(hu, shape)), peers, 8)
    peers = {"SimpleITK LabelLinear": itk(labels, sitk.sitkLabelLinear, sitk.sitkUInt8)}
    row(f"Label resampling, {name}", call(lambda: resample_labels(classes, shape)), peers, 40)
    spacings = image.GetSpacing()[::-1], spacing[::-1]
    nnunet = on_every_core(lambda: resample_data_or_seg_to_shape(floats, shape, *spacings, force_separate_z=None))
    row(f"Cubic resampling, {name}", call(lambda: resample(hu, shape, 3)), {"nnU-Net": nnunet}, 20)


def run():
    torch.set_num_threads(CORES)
    for name in ("liver", "chest"):
        compare(name)
