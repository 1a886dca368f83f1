"""Known smooth warps of real scans, made by SimpleITK, with noise and another contrast."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

LARGEST_MM, NOISE_HU = 20, 20
_CONTRAST = ([-1000, -100, 30, 100, 200, 400, 3000], [-1000, -100, 40, 65, 110, 380, 3000])
"""As if the contrast agent had washed out: enhanced organs and vessels lose most of their lead over muscle."""


def body_points(image, rng, count=2000):
    """Random points inside the skin, lungs included, in LPS."""
    small = sitk.Shrink(image, (4, 4, 1))
    pieces, _ = ndimage.label(ndimage.binary_opening(sitk.GetArrayFromImage(small) > -500, np.ones((1, 3, 3))))
    body = ndimage.binary_fill_holes(pieces == np.bincount(pieces[pieces > 0]).argmax(), np.ones((1, 3, 3)))
    index = rng.permutation(np.argwhere(body))[:count, ::-1]
    return np.array([small.TransformIndexToPhysicalPoint(at) for at in index.tolist()])


def warped(image, rng, knots_mm):
    """A fixed scan made from `image`, points of its body, and where they truly lie in `image`.

    The warp is a cubic B-spline with random coefficients about `knots_mm` apart, scaled so that the body moves by up to
    `LARGEST_MM`.
    """
    mesh = np.maximum(np.rint(np.multiply(image.GetSize(), image.GetSpacing()) / knots_mm), 1).astype(int)
    spline, probes = sitk.BSplineTransformInitializer(image, mesh.tolist()), body_points(image, rng)
    coefficients = rng.normal(size=spline.GetNumberOfParameters())
    spline.SetParameters(coefficients.tolist())
    largest = np.linalg.norm(apply(spline, probes) - probes, axis=1).max()
    spline.SetParameters((coefficients * LARGEST_MM / largest).tolist())
    size = [n // step + 1 for n, step in zip(image.GetSize(), (4, 4, 1), strict=True)]
    spacing = np.multiply(image.GetSpacing(), (4, 4, 1)).tolist()
    field = sitk.TransformToDisplacementField(
        spline, sitk.sitkVectorFloat64, size, image.GetOrigin(), spacing, image.GetDirection()
    )
    truth = sitk.DisplacementFieldTransform(field)
    hu = np.interp(sitk.GetArrayFromImage(sitk.Resample(image, truth, sitk.sitkLinear, -1000)), *_CONTRAST)
    fixed = sitk.GetImageFromArray((hu + NOISE_HU * rng.standard_normal(hu.shape, np.float32)).astype(np.int16))
    fixed.CopyInformation(image)
    points = body_points(fixed, rng)
    return fixed, points, apply(truth, points)


def apply(transform, points):
    return np.array([transform.TransformPoint(point) for point in points.tolist()])
