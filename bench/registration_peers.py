"""SimpleITK and elastix, each tuned for speed on the known-transform protocol. Both return a 4×4 pose.

Their usual settings spend most of their time smoothing and differentiating whole volumes. These do neither.
"""

import itk
import numpy as np
import SimpleITK as sitk

from .measure import CORES
from .protocol import as_pose

# The shrink factor, the points, and the first and last step in millimetres.
SIMPLEITK_QUICK = ((8, 5_000, 4, 0.2), (1, 15_000, 0.5, 0.01))
SIMPLEITK_CAREFUL = ((8, 5_000, 4, 0.2), (1, 30_000, 0.5, 0.005))
ELASTIX_TUNED = {
    "NumberOfResolutions": [2],
    "ImagePyramidSchedule": [4, 4, 4, 1, 1, 1],
    "FixedImagePyramid": ["FixedShrinkingImagePyramid"],
    "MovingImagePyramid": ["MovingShrinkingImagePyramid"],
    "MaximumNumberOfIterations": [50, 150],
}


def simpleitk(fixed, moving, levels):
    """Mattes' mutual information on random points, by regular steps."""
    transform = sitk.Euler3DTransform(fixed.TransformContinuousIndexToPhysicalPoint([n / 2 for n in fixed.GetSize()]))
    for factor, points, first_mm, last_mm in levels:
        scans = [sitk.BinShrink(scan, [factor] * 3) if factor > 1 else scan for scan in (fixed, moving)]
        method = sitk.ImageRegistrationMethod()
        method.SetMetricAsMattesMutualInformation(48)
        method.SetMetricSamplingStrategy(method.RANDOM)
        method.SetMetricSamplingPercentage(min(1, points / scans[0].GetNumberOfPixels()), seed=1)
        method.MetricUseFixedImageGradientFilterOff()
        method.MetricUseMovingImageGradientFilterOff()
        method.SetInterpolator(sitk.sitkLinear)
        method.SetOptimizerAsRegularStepGradientDescent(first_mm, last_mm, 200, 0.6, 1e-12)
        method.SetOptimizerScales([1e4] * 3 + [1] * 3)
        method.SetInitialTransform(transform, inPlace=True)
        method.Execute(*scans)
    return as_pose(transform)


def as_itk(image):
    """A view, so that no copy is timed."""
    view = itk.image_view_from_array(sitk.GetArrayViewFromImage(image))
    view.SetOrigin(image.GetOrigin())
    view.SetSpacing(image.GetSpacing())
    view.SetDirection(itk.matrix_from_array(np.reshape(image.GetDirection(), (3, 3))))
    return view


def elastix(fixed, moving, changes=ELASTIX_TUNED, mask=None):
    """Its default rigid parameters, which use Mattes' mutual information, with `changes`. No image is resampled."""
    parameters = itk.ParameterObject.New()
    changes = {"WriteResultImage": ["false"], "ResampleInterpolator": ["FinalLinearInterpolator"], **changes}
    own = {name: list(map(str, values)) for name, values in changes.items()}
    parameters.AddParameterMap({**parameters.GetDefaultParameterMap("rigid"), **own})
    method = itk.ElastixRegistrationMethod.New(as_itk(fixed), as_itk(moving))
    if mask is not None:
        method.SetFixedMask(as_itk(mask))
    method.SetParameterObject(parameters)
    method.SetLogToConsole(False)
    method.SetNumberOfThreads(CORES)
    method.Update()
    found = method.GetTransformParameterObject().GetParameterMap(0)
    centre, numbers = (list(map(float, found[name])) for name in ("CenterOfRotationPoint", "TransformParameters"))
    return as_pose(sitk.Euler3DTransform(centre, *numbers[:3], numbers[3:]))
