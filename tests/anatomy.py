"""Generated patients for registration, moved by SimpleITK so that our own resampler is never its own judge."""

from functools import cache

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

SPACING = (3.0, 3.4, 4.0)
SIZE = (100, 76, 56)
ORIGIN = (-150.0, -125.0, 300.0)


def image_of(array, spacing=SPACING, origin=ORIGIN):
    image = sitk.GetImageFromArray(array)
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    return image


@cache
def _tissues(seed, width):
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in SIZE[::-1]), indexing="ij")
    x, y = x / width, y / width
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=z.shape), 2)
    hu = np.digitize(field / field.std(), [-0.7, 0.2, 1.3]).choose([-100, 30, 70, 160])
    liver = ((x + 0.3) / 0.4) ** 2 + (y / 0.45) ** 2 + ((z - 0.1) / 0.4) ** 2 < 1
    hu[liver] += 60
    hu[((abs(x) - 0.35) / 0.3) ** 2 + (y / 0.5) ** 2 + ((z - 1) / 0.5) ** 2 < 1] = -850
    hu[(x / 0.1) ** 2 + ((y - 0.5) / 0.13) ** 2 < 1] = 600
    hu[(x / 0.85) ** 2 + (y / 0.8) ** 2 > 1] = -1000
    labels = liver.astype(np.uint8)
    labels[2:5, 36:40, 48:52] = 2
    return ndimage.gaussian_filter(hu.astype(np.float32), 0.7), labels


def patient(seed=0, width=1.0):
    """A trunk with lungs, a spine, a liver (label 1) and blobs of its own. Label 2 is at its lower end."""
    return tuple(map(image_of, _tissues(seed, width)))


def rigid(image, degrees, mm):
    centre = image.TransformContinuousIndexToPhysicalPoint((np.array(image.GetSize()) / 2).tolist())
    return sitk.Euler3DTransform(centre, *np.radians(degrees).tolist(), list(map(float, mm)))


def moved(image, truth, noise=0, seed=0):
    """The scan to which `truth` leads from `image`. Its field of view follows the shift, wherever that goes."""
    grid, is_labels = sitk.Image(image), image.GetPixelID() == sitk.sitkUInt8
    grid.SetOrigin(np.add(image.GetOrigin(), np.round(truth.GetTranslation(), -2)).tolist())
    method, outside = (sitk.sitkNearestNeighbor, 0) if is_labels else (sitk.sitkLinear, -1000)
    result = sitk.Resample(image, grid, truth.GetInverse(), method, outside)
    if not noise:
        return result
    array = sitk.GetArrayFromImage(result)
    return image_of(
        array + np.random.default_rng(seed).normal(0, noise, array.shape).astype(np.float32), origin=grid.GetOrigin()
    )


def write(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)
    return path


def error_mm(found, truth, image):
    """The largest distance between where two transforms put the corners of the middle of a scan."""
    corners = (np.indices((2, 2, 2)).reshape(3, -1).T * 0.6 + 0.2) * image.GetSize()
    points = map(image.TransformContinuousIndexToPhysicalPoint, corners.tolist())
    return max(np.linalg.norm(np.subtract(found.TransformPoint(p), truth.TransformPoint(p))) for p in points)
