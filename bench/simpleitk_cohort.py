"""The cohort job as a SimpleITK script: a process on each core, to the same kind of Zarr, with no verification.

It takes the short cuts that an expert would: the body is found on a shrunken copy, and reorientation and cropping
are left to the one resampling call.
"""

import itertools
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import zarr

SPACING = 1.5


def corners(mask):
    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.ComputePerimeterOff()
    shapes.Execute(mask)
    box = shapes.GetBoundingBox(max(shapes.GetLabels(), key=shapes.GetNumberOfPixels))
    ends = [(start - 0.5, start + size - 0.5) for start, size in zip(box[:3], box[3:], strict=True)]
    return [mask.TransformContinuousIndexToPhysicalPoint(corner) for corner in itertools.product(*ends)]


def prepare(path, out):
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    image = sitk.ReadImage(path)
    labels = sitk.ReadImage(path.parents[1] / "labelsTr" / path.name, sitk.sitkUInt8)
    points = corners(sitk.ConnectedComponent(sitk.Shrink(image, (4, 4, 1)) > -500)) + corners(labels > 0)
    low, high = np.min(points, axis=0), np.max(points, axis=0)
    size = np.rint((high - low) / SPACING).astype(int).tolist()
    grid = ((low + SPACING / 2).tolist(), [SPACING] * 3, np.eye(3).ravel().tolist())
    image = sitk.Resample(image, size, sitk.Transform(), sitk.sitkLinear, *grid, -1000, sitk.sitkFloat32)
    image = sitk.IntensityWindowing(image, -200, 300, 0, 1)
    labels = sitk.Resample(labels, size, sitk.Transform(), sitk.sitkLabelLinear, *grid, 0)
    for name, result in (("image", image), ("labels", labels)):
        zarr.create_array(
            out / path.name / name,
            data=sitk.GetArrayViewFromImage(result),
            chunks=(64, 64, 64),
            shards=tuple(-(-n // 64) * 64 for n in size[::-1]),
            compressors=zarr.codecs.BloscCodec(cname="lz4", clevel=1, shuffle="noshuffle"),
        )


if __name__ == "__main__":
    source, out = map(Path, sys.argv[1:])
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(prepare, sorted(source.glob("imagesTr/*.nii.gz")), itertools.repeat(out)))
