"""Dice after each of five simulated clicks, and the time of a click, on real tumours and on planted ones.

Each click is at the deepest voxel of the largest piece of the error. A lesion is a 26-connected piece of its label, and
none is left out. `python -m bench.clicks --sam2` measures SAM 2 on the real tumours instead.
"""

import sys
import time
from dataclasses import dataclass
from functools import cache

import numpy as np
import SimpleITK as sitk
from ctprep.engine.segmenting.clicks import Click, segment_clicks
from ctprep.kernels import ball_closing, ball_dilation, ball_erosion, connected_components, distance_transform, resample
from ctprep.storage.grid import corner, placed, widened
from scipy import ndimage

from . import data

CLICKS = 5
TUNING_SEED, HELD_OUT_SEED = 1, 2
"""The method's constants were chosen on lesions planted with the first seed. The second has the other shapes."""
REAL = {
    "liver_31": ("msd_liver_small/imagesTr/liver_31.nii.gz", "msd_liver_small/labelsTr/liver_31.nii.gz", 2),
    "liver_45": ("msd_liver_small/imagesTr/liver_45.nii.gz", "msd_liver_small/labelsTr/liver_45.nii.gz", 2),
    "sts_002": ("sts_002/image.nii.gz", "sts_002/mask.nii.gz", 1),
}
# The series, its acquisition if it has several, and a voxel in its liver.
HOSTS = (
    ("hcc_006_liver/103_liver_3_phase", None, (78, 260, 110)),
    ("hcc_011_three_phases", "2", (50, 280, 110)),
    ("crlm_1004", None, (25, 270, 130)),
)
LOOKS = ("dark", "faint", "bright", "necrotic", "rimmed", "mottled", "bulging", "outside")
"""The last two replace what was there: across the liver's surface, and in the tissue about it."""


@dataclass(frozen=True)
class Lesion:
    name: str
    image: np.ndarray
    spacing: np.ndarray
    box: tuple
    mask: np.ndarray


def pieces(mask):
    labels, _ = connected_components(mask)
    return [(box, labels[box] == value) for value, box in enumerate(ndimage.find_objects(labels), 1)]


def real():
    for name, (image_path, labels_path, value) in REAL.items():
        image = sitk.ReadImage(data.SHARED / "nifti" / image_path)
        hu, spacing = sitk.GetArrayFromImage(image), np.array(image.GetSpacing()[::-1])
        for number, (box, mask) in enumerate(pieces(data.read(data.SHARED / "nifti" / labels_path) == value), 1):
            yield Lesion(f"{name}, lesion {number}", hu, spacing, box, mask)


@cache
def host(series, acquisition, voxel):
    """A full-size scan, its spacing, and roughly its liver."""
    image = sitk.ReadImage(data.acquisitions(series, acquisition is not None)[acquisition], sitk.sitkInt16)
    hu, spacing = sitk.GetArrayFromImage(image), np.array(image.GetSpacing()[::-1])
    smooth = ndimage.gaussian_filter(hu.astype(np.float32), 2 / spacing)
    like = np.abs(smooth - np.median(smooth[widened(tuple(slice(n, n + 1) for n in voxel), 4, hu.shape)])) < 20
    labels, _ = connected_components(ball_erosion(like, 7, spacing))
    liver = labels == np.bincount(labels[labels > 0]).argmax()
    return hu, spacing, ball_closing(ball_dilation(liver, 8, spacing), 8, spacing)


@cache
def shapes():
    """The real liver tumours that have no image, of at least 60 voxels of 3×2×2 mm."""
    paths = sorted((data.SHARED / "masks" / "msd_liver_tumour").rglob("*.nii.gz"))
    return [np.pad(mask, 2) for path in paths for _, mask in pieces(data.read(path) == 2) if mask.sum() >= 60]


def painted(look, hu, mask, spacing, rng):
    """Hounsfield units with a lesion in them. It keeps the scan's own noise."""
    depth = distance_transform(mask, spacing)
    texture = ndimage.gaussian_filter(rng.normal(size=mask.shape), max(depth.max() / 5, 1.5) / spacing)
    texture, depth, strength = texture / texture.std(), depth / depth.max(), rng.uniform(25, 60)
    blur = np.hypot(rng.uniform(0.6, 1.6), 0.3 * spacing) / spacing
    if look in LOOKS[-2:]:
        tissue = rng.uniform(10, 90) + rng.uniform(0, 10) * texture + rng.normal(0, 15, mask.shape)
        return hu + ndimage.gaussian_filter(mask.astype(float), blur / 2) * (tissue - hu)
    added = {
        "dark": -strength * (0.7 + 0.6 * depth) + 4 * texture,
        "faint": -strength / 2.5 + 2 * texture,
        "bright": 0.8 * strength + 7 * texture,
        "necrotic": -0.6 * strength - 35 * (depth + 0.15 * texture > 0.5),
        "rimmed": np.where(depth < 0.25, 0.3, -1) * strength + 4 * texture,
        "mottled": -0.7 * strength + 16 * texture,
    }[look]
    return hu + ndimage.gaussian_filter(added * mask, blur)


@cache
def sites(scan, look):
    """Where the middle of a lesion may be, and the voxels that it may take."""
    _, spacing, liver = host(*scan)
    if look not in LOOKS[-2:]:
        return np.argwhere(liver[:, ::4, ::4]) * (1, 4, 4), liver
    away = distance_transform(~liver[:, ::4, ::4], spacing * (1, 4, 4))
    near, far = (0, 5) if look == "bulging" else (10, 30)
    return np.argwhere((away > near) & (away <= far)) * (1, 4, 4), np.ones_like(liver)


def planted(seed, count):
    """Real tumours' shapes, 8 to 100 mm across, in real scans. Those in the liver are cut off at its surface."""
    rng, donors = np.random.default_rng(seed), shapes()[seed % 2 :: 2]
    for number in range(count):
        scan, look = HOSTS[number // len(LOOKS) % len(HOSTS)], LOOKS[number % len(LOOKS)]
        (hu, spacing, _), (middles, room) = host(*scan), sites(scan, look if look in LOOKS[-2:] else None)
        donor, diameter = donors[rng.integers(len(donors))], np.exp(rng.uniform(np.log(8), np.log(100)))
        scale = diameter / np.cbrt(donor.sum() * 12 * 6 / np.pi)
        size = np.ceil(np.array(donor.shape) * (3, 2, 2) * scale / spacing).astype(int)
        shape = np.pad(resample(ndimage.gaussian_filter(donor.astype(np.float32), 0.6), tuple(size.tolist())) > 0.5, 3)
        tries = []
        for start in middles[rng.integers(len(middles), size=12)] - np.array(shape.shape) // 2:
            at = tuple(map(slice, start.tolist(), (start + shape.shape).tolist()))
            box = widened(at, 0, hu.shape)
            tries.append((box, placed(shape, at, box) & room[box]))
        box, mask = max(tries, key=lambda tried: min(tried[1].sum(), 0.85 * shape.sum()))
        labels, _ = connected_components(mask)
        mask = labels == np.bincount(labels[mask]).argmax()
        image = hu.copy()
        image[box] = np.rint(painted(look, hu[box], mask, spacing, rng))
        yield Lesion(look, image, spacing, box, mask)


def next_click(truth, mask, spacing):
    """The deepest voxel of the largest piece that is missed or wrongly held, and whether it is missed."""
    errors = []
    for wrong, positive in ((truth & ~mask, True), (mask & ~truth, False)):
        labels, count = connected_components(wrong)
        if count:
            sizes = np.bincount(labels[wrong])
            errors.append((sizes.max(), positive, labels == sizes.argmax()))
    _, positive, piece = max(errors, key=lambda error: error[:2])
    depth = distance_transform(np.pad(piece, 1), spacing)
    deepest = np.argwhere(depth == depth.max())
    middle = deepest[np.linalg.norm((deepest - deepest.mean(axis=0)) * spacing, axis=1).argmin()]
    return middle - 1, positive


def simulate(lesion, segment=segment_clicks):
    """After each click: the Dice, its processor time, the clicks so far, and the result."""
    clicks, box, mask, seconds = [], lesion.box, np.zeros_like(lesion.mask), 0.0
    for number in range(CLICKS + 1):
        both = tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(box, lesion.box, strict=True))
        truth, found = placed(lesion.mask, lesion.box, both), placed(mask, box, both)
        dice = 2 * (truth & found).sum() / (truth.sum() + found.sum())
        if number:
            yield dice, seconds, list(clicks), (box, mask)
        if dice < 1 and number < CLICKS:
            voxel, positive = next_click(truth, found, lesion.spacing)
            clicks.append(Click(tuple((voxel + corner(both)).tolist()), positive))
            start = time.process_time()
            box, mask = segment(lesion.image, lesion.spacing, clicks)
            seconds = time.process_time() - start


def table(title, lesions, segment=segment_clicks):
    print(f"\n| {title} | Lesions | Voxels | Dice after 1 click | 2 | 3 | 4 | 5 | Click, median | Slowest |")
    print("|---|" + "--:|" * (CLICKS + 4))
    rows = {}
    for lesion in lesions:
        if not rows:
            next(simulate(lesion, segment))  # compiles the kernels
        result = lesion.mask.sum(), *np.array([step[:2] for step in simulate(lesion, segment)]).T
        rows.setdefault(lesion.name, []).append(result)
    rows["All, median"] = [result for results in rows.values() for result in results]
    for name, results in rows.items():
        voxels, dice, seconds = map(np.array, zip(*results, strict=True))
        cells = [name, str(len(results)), f"{np.median(voxels):.0f}", *(f"{d:.2f}" for d in np.median(dice, axis=0))]
        print("|", " | ".join(cells), f"| {np.median(seconds):.2f} s | {seconds.max():.2f} s |", flush=True)


def run():
    table("Real tumours", real())
    table("Planted in full-size scans", planted(HELD_OUT_SEED, 96))


if __name__ == "__main__":
    if "--sam2" in sys.argv:
        from ctprep.engine.segmenting.sam2 import Sam2

        del sys.path[0]  # the project's root, whose `kernels` would hide the package that transformers imports
        table("Real tumours, SAM 2", real(), Sam2("facebook/sam2.1-hiera-tiny"))
    else:
        run()
