"""A liver with a portal and a hepatic tree whose branches are known, in LPS millimetres."""

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from ctprep.engine.resection.anatomy import Anatomy
from ctprep.engine.resection.bezier import Frame, Patch
from ctprep.kernels.backend.device import get_device
from ctprep.kernels.masks.bits import Bits
from ctprep.storage.grid import Grid

HILUM, CAVA = (5, -8, -12), (15, 42, 22)
PORTAL = [
    ((12, -8, -50), HILUM, 6),
    (HILUM, (-30, -8, -6), 4),
    (HILUM, (38, -12, -4), 3.5),
    ((-30, -8, -6), (-55, -18, 0), 2.5),
    ((-30, -8, -6), (-48, 18, -8), 2.5),
    ((38, -12, -4), (60, -8, 0), 2.5),
]
HEPATIC = [
    ((15, 42, -40), (15, 42, 44), 9),
    (CAVA, (-30, 14, 16), 4),
    (CAVA, (4, -28, 16), 3.5),
    (CAVA, (48, 6, 14), 3.5),
    ((-30, 14, 16), (-56, 0, 12), 2.5),
]


class Liver:
    """An egg of 150×100×80 mm. `steps` has the LPS step along each array axis as a column."""

    def __init__(self, steps=None):
        steps = np.eye(3)[::-1] * [2.5, 2, 2] if steps is None else steps
        shape = (np.array([124, 132, 176]) / np.linalg.norm(steps, axis=0)).astype(int)
        self.grid = Grid.of(shape, steps, -steps @ (shape - 1) / 2 + [0.13, 0.29, 0.41])
        self.points = self.grid.world(np.indices(shape).reshape(3, -1).T).reshape(*shape, 3)
        self.liver = np.square(self.points / [75, 50, 40]).sum(axis=3) < 1
        self.portal, self.hepatic, self.cava = self.tubes(PORTAL), self.tubes(HEPATIC), self.tubes(HEPATIC[:1])

    def tubes(self, tubes):
        mask = np.zeros(self.grid.shape, bool)
        for start, end, radius in tubes:
            way, offsets = np.subtract(end, start), self.points - start
            along = (offsets @ way / max(way @ way, 1)).clip(0, 1)
            mask |= np.square(offsets - along[..., None] * way).sum(axis=3) <= radius**2
        return mask

    def balls(self, *balls):
        return self.tubes([(centre, centre, radius) for centre, radius in balls]) & self.liver

    def anatomy(self, tumour, **vessels):
        return Anatomy(self.grid, self.liver, tumour, vessels, get_device("cpu"))

    def write(self, folder, **masks):
        folder.mkdir(parents=True)
        affine = np.diag([-1, -1, 1, 1]) @ self.grid.matrix
        for name, mask in ({"liver": self.liver} | masks).items():
            voxels = mask.astype(np.int16 if name == "ct" else np.uint8)
            nib.save(nib.Nifti1Image(voxels, affine), folder / f"{name}.nii.gz")


def dome(top, normal, bend=0.0, half=150):
    """A plane through `top`, or a paraboloid. What lies behind it, against `normal`, is removed."""
    normal = np.divide(normal, np.linalg.norm(normal))
    first = np.cross(normal, [0.1, 0.2, 1])
    first /= np.linalg.norm(first)
    frame = Frame(np.array(top, float), np.array([first, np.cross(normal, first), normal]), np.array([half, half]))
    return Patch.through(frame, -bend * np.square(frame.nodes).sum(axis=2) / 2)


def real_anatomy(folder, file):
    """A shared liver with its vessels (1) and any tumour (2)."""
    image = sitk.ReadImage(folder / "liver.nii.gz")
    images = (image, sitk.ReadImage(folder / f"{file}.nii.gz"))
    liver, labels = (sitk.GetArrayFromImage(sitk.DICOMOrient(own, "LPS")) for own in images)
    box = Bits.of(liver).box(margin=7)
    grid = Grid.of(liver[box].shape, np.eye(3)[::-1] * image.GetSpacing()[::-1], np.zeros(3))
    return Anatomy(grid, liver[box] > 0, labels[box] == 2, {"vessel": labels[box] == 1}, get_device("cpu"))
