"""The known-transform protocol: perturb a real scan with SimpleITK, register it back, and measure the error."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from ctprep.storage.grid import Grid
from ctprep.storage.volume import Volume
from scipy import ndimage
from scipy.stats import entropy

SEED = 20260713
SPACING_MM = 1.5
AIR = -1000.0


def isotropic(image):
    size = np.rint(np.multiply(image.GetSize(), image.GetSpacing()) / SPACING_MM).astype(int).tolist()
    grid = image.GetOrigin(), [SPACING_MM] * 3, image.GetDirection()
    return sitk.Resample(image, size, sitk.Transform(), sitk.sitkLinear, *grid, AIR, sitk.sitkFloat32, True)


def as_volume(image):
    steps = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return Volume(sitk.GetArrayFromImage(image), Grid.of(image.GetSize()[::-1], steps[:, ::-1], image.GetOrigin()))


def as_pose(transform):
    """The 4×4 matrix of a linear SimpleITK transform."""
    origin, *axes = np.array([transform.TransformPoint(point) for point in np.eye(4, 3, -1).tolist()])
    return np.vstack([np.column_stack([*(axes - origin), origin]), [0, 0, 0, 1]])


def as_transform(pose):
    return sitk.AffineTransform(pose[:3, :3].ravel().tolist(), pose[:3, 3].tolist())


def body(image):
    """Above -500 HU, the largest component, closed with a ball of two voxels."""
    largest = sitk.RelabelComponent(sitk.ConnectedComponent(image > -500)) == 1
    return sitk.BinaryMorphologicalClosing(largest, [2] * 3)


def targets(mask, rng, count=1000):
    """The positions of voxels of a mask."""
    volume = as_volume(mask)
    chosen = np.sort(rng.choice(np.flatnonzero(volume.array), count, replace=False))
    return volume.grid.world(np.column_stack(np.unravel_index(chosen, volume.grid.shape)))


@dataclass(frozen=True)
class Trial:
    fixed: sitk.Image
    moving: sitk.Image
    truth: np.ndarray
    """From the fixed scan to the moving one."""
    targets: np.ndarray

    def errors(self, pose):
        """TRE50 and TRE95 in millimetres."""
        wrong = pose - self.truth
        return np.percentile(np.linalg.norm(self.targets @ wrong[:3, :3].T + wrong[:3, 3], axis=1), [50, 95])


def perturb(fixed, points, rng, mm=20, degrees=10):
    centre = fixed.TransformContinuousIndexToPhysicalPoint(((np.array(fixed.GetSize()) - 1) / 2).tolist())
    angles, shift = np.radians(rng.uniform(-degrees, degrees, 3)), rng.uniform(-mm, mm, 3)
    truth = sitk.Euler3DTransform(centre, *angles.tolist(), shift.tolist())
    return Trial(fixed, sitk.Resample(fixed, truth.GetInverse(), sitk.sitkLinear, AIR), as_pose(truth), points)


def harden(fixed, points, rng, noise_hu=30):
    """±50 mm and ±25°, noise in both scans, and a third of the moving one gone from any side.

    In half the trials that third is cropped. In the others it is left as air, and so looks like data.
    """
    trial = perturb(fixed, points, rng, 50, 25)
    axis, at_end, cropped = rng.integers(3), rng.integers(2), rng.integers(2)
    size = fixed.GetSize()[axis]
    kept, gone = [slice(None)] * 3, [slice(None)] * 3
    cut = size - size // 3 if at_end else size // 3
    kept[axis], gone[axis] = (slice(cut), slice(cut, size)) if at_end else (slice(cut, size), slice(cut))
    trial.moving[tuple(gone)] = AIR
    scans = fixed, trial.moving[tuple(kept)] if cropped else trial.moving
    return Trial(*(_noisy(scan, noise_hu, rng) for scan in scans), trial.truth, points)


def _noisy(image, hu, rng):
    array = sitk.GetArrayViewFromImage(image)
    noisy = sitk.GetImageFromArray(array + np.float32(hu) * rng.standard_normal(array.shape, np.float32))
    noisy.CopyInformation(image)
    return noisy


class Judge:
    """Metrics of a pose by SciPy and NumPy, at random places in the fixed body.

    The places are off the voxel centres: there, interpolation smooths noise, and so favours half-voxel shifts.
    """

    def __init__(self, fixed, moving, mask, count):
        self.moving, rng = as_volume(moving), np.random.default_rng(SEED)
        self.places = targets(mask, rng, count) + rng.uniform(-0.5, 0.5, (count, 3)) * fixed.GetSpacing()
        self.values = _look_up(as_volume(fixed), self.places)

    def _both(self, pose):
        both = np.array([self.values, _look_up(self.moving, self.places @ pose[:3, :3].T + pose[:3, 3])])
        return both[:, ~np.isnan(both).any(axis=0)]

    def ncc(self, pose):
        return np.corrcoef(self._both(pose))[0, 1]

    def mi(self, pose):
        joint = np.histogram2d(*self._both(pose), bins=64, range=[(-1024, 1024)] * 2)[0]
        return entropy(joint.sum(axis=0)) + entropy(joint.sum(axis=1)) - entropy(joint.ravel())


def _look_up(volume, places):
    return ndimage.map_coordinates(volume.array, volume.grid.index(places).T, float, 1, cval=np.nan).clip(AIR, -AIR)
