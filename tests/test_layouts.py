"""Every layout of layouts.txt gives exactly its cases, and no further mask changes them."""

import gzip
import random
import re
import unicodedata
from functools import cache
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from ctprep.engine.liver.structures import VALUES, structure_of
from ctprep.storage.cases import ImageFile, SetAside
from ctprep.storage.discovery.find import discover
from ctprep.storage.discovery.layouts import Search
from ctprep.storage.discovery.manifest import write_manifest

_PARTS = re.split(r"(?m)^\[(.+)\]\n", Path(__file__).with_name("layouts.txt").read_text())
LAYOUTS = {title: text.strip().splitlines() for title, text in zip(_PARTS[1::2], _PARTS[2::2], strict=True)}
LIVER = Search(knows=lambda name: VALUES.get(structure_of(name)))
CT = np.int16(np.arange(6 * 6 * 4).reshape(6, 6, 4) * 9 - 1000)


@cache
def nifti(is_scan):
    return nib.Nifti1Image(CT if is_scan else np.uint8(CT > 0), np.diag([-1, -1, 1, 1])).to_bytes()


def put(root, name, is_scan):
    """All files have one grid, so that only their names can pair them."""
    (path := root / name).parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".mhd", ".mha", ".nrrd"):
        sitk.WriteImage(sitk.GetImageFromArray((CT if is_scan else np.int16(CT > 0)).T), path)
    else:
        path.write_bytes(gzip.compress(nifti(is_scan)) if path.suffix.lower() == ".gz" else nifti(is_scan))


def build(root, title):
    """Write a layout. Returns the cases that it must give, its stray masks, and how to search it."""
    cases, strays = {}, set()
    for line in LAYOUTS[title]:
        first, *words = (word.replace("%", " ") for word in line.split())
        if words[0] == "is":
            (root / first).write_text(line.partition(" is ")[2].replace("\\n", "\n"))
        elif first in ("stray", "unused", "skipped"):
            strays |= {*words} if first == "stray" else set()
            for name in words:
                put(root, name, first == "skipped")
        else:
            state, scan, *masks = words
            cases[first] = (state, scan) if state == "refused" else (state, scan, *sorted(masks))
            for name in {scan, *masks} - {"-"}:
                put(root, re.sub(r"(?<!/)=.*", "", name), name == scan)
    return cases, strays, LIVER if title.startswith("liver:") else Search()


def understood(root, dataset):
    cases, strays = {}, set()
    for case in dataset.cases:
        (scan,) = case.scans
        if isinstance(scan, SetAside):
            strays.add(scan.files[0].resolve().relative_to(root).as_posix())
            continue
        place = lambda file: file.path.resolve().relative_to(root).as_posix()  # noqa: E731
        image = place(scan) if scan.files else "-"
        masks = sorted(place(mask) + f"={mask.structure}" * bool(mask.structure) for mask in scan.masks)
        cases[case.name] = ("refused", image) if case.problem else (case.split, image, *masks)
    return cases, strays


def test_there_are_layouts_enough():
    assert len(LAYOUTS) == len(_PARTS) // 2 >= 80


@pytest.mark.parametrize("title", LAYOUTS)
def test_layout(source, title):
    *expected, search = build(source, title)
    assert understood(source, discover(source, search=search)) == tuple(expected)


@pytest.mark.parametrize("title", [title for title in LAYOUTS if not title.startswith("liver:")])
def test_a_written_manifest_gives_the_same_cases(source, tmp_path, title):
    build(source, title)
    write_manifest(tmp_path / "list.csv", dataset := discover(source))
    again = discover(tmp_path / "list.csv")
    usable = [without_problems(found) for found in (dataset, again)]
    assert understood(source, usable[0]) == understood(source, usable[1])
    assert [case.name for case in again.cases] == [case.name for case in dataset.cases]
    assert again.classes == dataset.classes


def without_problems(dataset):
    return type(dataset)([case for case in dataset.cases if not case.problem])


def scan_cases(root, files):
    cases = (case for case in discover(root).cases if isinstance(case.scans[0], ImageFile))
    return {(case.name, case.split, case.files[0]) for case in cases if case.files[0].relative_to(root) in files}


@pytest.mark.parametrize("seed", range(3))
def test_one_more_mask_never_changes_the_cases(tmp_path, seed):
    """The new mask is made of the layout's own words and the usual ones, to come close to a pairing."""
    rng = random.Random(seed)
    usual = ["seg", "mask", "liver", "ct", "labels", "images", "test", "pred", "1", "001", "0000", "tumor", "pet"]
    for n, title in enumerate(title for title in LAYOUTS if not title.startswith("liver:")):
        build(root := tmp_path / str(n) / "in", title)
        files = sorted(file.relative_to(root) for file in root.rglob("*.*") if file.is_file())

        before = scan_cases(root, files)
        for _ in range(3):
            stems = [*usual, *(file.name.partition(".n")[0] for file in files)]
            folders = [*rng.choice(files).parts[: rng.randint(-3, -1)], *rng.sample(stems, rng.randint(0, 1))]
            name = Path(*folders, "_".join(rng.sample(stems, rng.randint(1, 2))) + ".nii")
            if not (root / name).exists() and not any((root / folder).is_file() for folder in name.parents):
                put(root, name, False)
                assert scan_cases(root, files) == before, (title, name)


@pytest.mark.parametrize("forms", [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_in_either_form(source, forms):
    image, mask = (unicodedata.normalize(form, "Müller_é") for form in forms)
    for name in (f"images/{image}.nii", f"labels/{mask}.nii"):
        put(source, name, name[0] == "i")
    (source / "list.csv").write_text(f"image,label\nimages/{mask}.nii,labels/{image}.nii")
    for found in (discover(source), discover(source / "list.csv")):
        assert understood(source, found)[0] == {"Müller_é": ("train", f"images/{image}.nii", f"labels/{mask}.nii")}


def test_a_linked_folder_counts_where_it_is_linked(source):
    for case in "abc":
        put(source, f"all/{case}/ct.nii", True)
        put(source, f"all/{case}/seg.nii", False)
    for link, case in (("test/a", "a"), ("train/b", "b"), ("val/b", "b"), ("test/loop", "..")):
        (source / link).parent.mkdir(exist_ok=True)
        (source / link).symlink_to(source / "all" / case)
    splits = {"a": "test", "b": "val", "c": "train"}
    expected = {case: (split, f"all/{case}/ct.nii", f"all/{case}/seg.nii") for case, split in splits.items()}
    assert understood(source, discover(source)) == (expected, set())


def test_splits_may_share_a_linked_folder_of_masks(source):
    for name in ("train/images/a.nii", "test/images/b.nii", "store/a.nii", "store/b.nii"):
        put(source, name, "images" in name)
    for split in ("train", "test"):
        (source / split / "labels").symlink_to(source / "store")
    expected = {"a": ("train", "train/images/a.nii", "store/a.nii"), "b": ("test", "test/images/b.nii", "store/b.nii")}
    assert understood(source, discover(source)) == (expected, set())


@pytest.mark.parametrize(
    ("files", "images", "masks", "expected"),
    [
        (
            "x/A/one.nii x/A/two.nii y/A-final.nii",
            "x/{case}/one.nii",
            "y/{case}-final",
            {"A": ("train", "x/A/one.nii", "y/A-final.nii")},
        ),
        (
            "x/p_1.nii x/p_1_b.nii y/p_1_left_lung.nii y/p_1_b_rib_2.nii",
            None,
            "**/{case}_{structure}.nii",
            {
                "p_1": ("train", "x/p_1.nii", "y/p_1_left_lung.nii=left_lung"),
                "p_1_b": ("train", "x/p_1_b.nii", "y/p_1_b_rib_2.nii=rib_2"),
            },
        ),
        (
            "x/a.nii y/predictions/a.nii y/labels/a.nii",
            None,
            "y/predictions/{case}",
            {"a": ("train", "x/a.nii", "y/predictions/a.nii")},
        ),
        (
            "test/a/x.nii test/a/xlate.nii test/a/y.nii test/a/xlate_seg_y.nii",
            "*/{case}/X.nii",
            "*/{case}/{structure}.nii",
            {"a": ("test", "test/a/x.nii", "test/a/xlate_seg_y.nii=xlate_seg_y", "test/a/y.nii=y")},
        ),
        ("p/x1.nii p/x2.nii p/x2_seg_yy.nii", "{case}/x1.nii", None, {"p": ("train", "p/x1.nii")}),
        (
            "labels/x1.nii truth/y1.nii",
            "labels/x{case}",
            "truth/y{case}",
            {"1": ("train", "labels/x1.nii", "truth/y1.nii")},
        ),
    ],
)
def test_patterns(source, files, images, masks, expected):
    for name in files.split():
        put(source, name, "y" not in name)
    assert understood(source, discover(source, search=Search(images, masks))) == (expected, set())
