"""NIfTI files that other tools get wrong: each is read right, or quarantined with its cause."""

import gzip
import shutil

import nibabel as nib
import numpy as np
import pytest
from helpers import AFFINE, PLAIN, add_case, assert_true_to, patch_header, prepare, save, scan, stored, table

pytestmark = pytest.mark.usefixtures("inline")
IMAGE, LABELS = scan()


def shifted(mm):
    return nib.affines.from_matvec(np.eye(3), mm) @ AFFINE


def with_forms(path, array, sform=None, qform=None):
    image = nib.Nifti1Image(array, None)
    image.set_qform(AFFINE if qform is None else qform, int(qform is not None))
    image.set_sform(sform, int(sform is not None))
    nib.save(image, path)


def big_endian(image, labels):
    header = nib.Nifti1Header(endianness=">")
    header.set_data_dtype(">i2")
    nib.save(nib.Nifti1Image(IMAGE, AFFINE, header), image)


def with_extension(image, labels):
    made = nib.Nifti1Image(IMAGE, AFFINE)
    made.header.extensions.append(nib.nifti1.Nifti1Extension(6, b"a comment" * 50))
    nib.save(made, image)


def two_gzip_members(image, labels):
    data = gzip.decompress(image.read_bytes())
    image.write_bytes(gzip.compress(data[:5000]) + gzip.compress(data[5000:]))


def reoriented_mask(image, labels):
    nib.save(nib.Nifti1Image(LABELS, AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]]), labels)


def cropped_mask(image, labels):
    nib.save(nib.Nifti1Image(LABELS, AFFINE).slicer[3:33, 2:28, 1:], labels)


def finer_mask(image, labels):
    halves = nib.affines.from_matvec(np.diag([0.5, 0.5, 1]), [-0.25, -0.25, 0])
    save(labels, LABELS.repeat(2, 0).repeat(2, 1), AFFINE @ halves)


READABLE = {
    "qform_only": lambda i, m: with_forms(i, IMAGE, qform=AFFINE),
    "sform_wins": lambda i, m: with_forms(i, IMAGE, AFFINE, shifted([30, 0, 0])),
    "scaled": lambda i, m: save(i, ((IMAGE + 2000) * 2).astype(np.uint16), scl_slope=0.5, scl_inter=-2000),
    "intercept": lambda i, m: save(i, (IMAGE + 2000).astype(np.uint16), scl_slope=1, scl_inter=-2000),
    "zero_slope": lambda i, m: patch_header(i, scl_slope=0, scl_inter=5),
    "nan_intercept": lambda i, m: patch_header(i, scl_slope=1, scl_inter=np.nan),
    "float64": lambda i, m: save(i, IMAGE + 1e-3 * (np.indices(IMAGE.shape)[2] > 9)),
    "int32": lambda i, m: save(i, IMAGE.astype(np.int32)),
    "float_labels": lambda i, m: save(m, LABELS * 0.99999),
    "trailing_axis": lambda i, m: (save(i, IMAGE[..., None]), save(m, LABELS[..., None, None])),
    "metres": lambda i, m: save(i, IMAGE, np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE, xyzt_units=9),
    "nifti2": lambda i, m: nib.save(nib.Nifti2Image(IMAGE, AFFINE), i),
    "not_compressed": lambda i, m: i.write_bytes(gzip.decompress(i.read_bytes())),
    "rounded_mask": lambda i, m: save(m, LABELS, shifted([0.04, -0.03, 0.05])),
    **{
        f.__name__: f for f in (big_endian, with_extension, two_gzip_members, reoriented_mask, cropped_mask, finer_mask)
    },
}


@pytest.mark.parametrize("name", READABLE)
def test_unusual_files_give_the_same_result(source, out, name):
    add_case(source, "clean")
    READABLE[name](*add_case(source, "odd"))
    assert prepare(source, out, **PLAIN).exit_code == 0
    assert_true_to(out, "odd", IMAGE)
    assert (stored(out, "odd")[1] != stored(out, "clean")[1]).sum() <= (
        5 if name in ("metres", "nifti2") else 0
    )  # rounding moves ties


def test_a_skewed_sform_is_followed(source, out):
    skewed = AFFINE.copy()
    skewed[0, 1] = skewed[1, 2] = 0.004
    add_case(source, "c", affine=skewed)
    prepare(source, out, **PLAIN)
    assert_true_to(out, "c", IMAGE, skewed)


def test_values_past_int16_and_labels_past_255_survive(source, out):
    image, labels = scan(shape=(90, 80, 60))
    image, labels = image.astype(np.int32), labels.astype(np.int32)
    image[40, 40, 55], labels[40, 40, 55] = 70000, 40000
    add_case(source, "c", image, labels, np.diag([-1, -1, 1, 1]))
    prepare(source, out, **PLAIN | {"spacing": "native"})
    np.testing.assert_array_equal(stored(out, "c")[0], image.T)
    np.testing.assert_array_equal(stored(out, "c")[1], labels.T)


def flip_a_byte(image, labels):
    data = bytearray(image.read_bytes())
    data[len(data) // 2] ^= 0x10
    image.write_bytes(data)


def truncated_plain(image, labels):
    image.write_bytes(gzip.decompress(image.read_bytes())[:-100])


def one_nan(image, labels):
    array = IMAGE.astype(np.float32)
    array[5, 5, 15] = np.nan
    save(image, array)


def padded_without_intercept(image, labels):
    array = IMAGE + 1024
    array[0] = -2000
    save(image, array)


BROKEN = {
    "truncated": (lambda i, m: i.write_bytes(i.read_bytes()[:9000]), "truncated"),
    "truncated_plain": (truncated_plain, "truncated"),
    "no_gzip_trailer": (lambda i, m: i.write_bytes(i.read_bytes()[:-6]), "truncated"),
    "flipped_byte": (flip_a_byte, "damaged"),
    "empty": (lambda i, m: i.write_bytes(b""), "not a NIfTI"),
    "text": (lambda i, m: i.write_text("version https://git-lfs.github.com/spec/v1\n" * 20), "not a NIfTI"),
    "dead_link": (lambda i, m: (i.unlink(), i.symlink_to("gone")), "cannot be opened"),
    "nan": (one_nan, "NaN"),
    "zero_spacing": (lambda i, m: patch_header(i, pixdim=[1, 0.9, 1.2, 0, 1, 1, 1, 1]), "spacing is zero"),
    "flat_sform": (lambda i, m: patch_header(i, srow_z=[0, 0, 0, 0]), "spacing is impossible"),
    "no_orientation": (lambda i, m: patch_header(i, sform_code=0, qform_code=0), "neither an sform nor a qform"),
    "terabyte": (lambda i, m: patch_header(i, dim=[3, 8192, 8192, 8192, 1, 1, 1, 1]), "the limit is"),
    "gigabytes": (lambda i, m: patch_header(i, dim=[3, 2000, 2000, 2000, 1, 1, 1, 1]), "header claims"),
    "absurd_offset": (lambda i, m: patch_header(i, vox_offset=2e7), "truncated"),
    "infinite_offset": (lambda i, m: patch_header(i, vox_offset=np.inf), "header is damaged"),
    "bad_datatype": (lambda i, m: patch_header(i, datatype=77), "header is damaged"),
    "four_d": (lambda i, m: save(i, np.stack([IMAGE, IMAGE], -1)), "not one 3-D volume"),
    "one_slice": (lambda i, m: save(i, IMAGE[:, :, :1]), "not one 3-D volume"),
    "normalised": (lambda i, m: save(i, (IMAGE - IMAGE.mean()) / IMAGE.std()), "not HU"),
    "windowed": (lambda i, m: save(i, IMAGE.clip(0, 255).astype(np.uint8)), "not HU"),
    "tenfold": (lambda i, m: save(i, IMAGE * 10), "not HU"),
    "no_intercept": (padded_without_intercept, "not HU"),
    "raised": (lambda i, m: save(i, IMAGE + 1024), "intercept is missing"),
    "lowered": (lambda i, m: save(i, IMAGE - 1024), "applied twice"),
    "soft_window": (lambda i, m: save(i, IMAGE.clip(-175, 200)), "window of -175 to 200"),
    "blank": (lambda i, m: save(i, np.full_like(IMAGE, -1000)), "every voxel is -1000"),
    "mask_as_image": (lambda i, m: shutil.copy(m, i), "not HU"),
    "mask_far_away": (lambda i, m: save(m, LABELS, shifted([500, 0, 0])), "does not lie on its image"),
    "mask_one_slice_off": (lambda i, m: save(m, LABELS, shifted([0, 0, 2.6])), "does not lie on its image"),
    "mask_half_voxel_off": (lambda i, m: save(m, LABELS, shifted([0.45, 0, 0])), "does not lie on its image"),
    "mask_of_shorter_scan": (lambda i, m: save(m, LABELS[:, :, :-1]), "does not lie on its image"),
    "forms_part": (
        lambda i, m: (with_forms(i, IMAGE, shifted([9, 0, 0]), AFFINE), with_forms(m, LABELS, qform=AFFINE)),
        "does not lie on its image",
    ),
    "probabilities": (lambda i, m: save(m, LABELS / 3), "whole numbers"),
    "negative_labels": (lambda i, m: save(m, LABELS.astype(np.int8) - 1), "whole numbers"),
    "no_image": (lambda i, m: i.unlink(), "has no image"),
}


def test_each_bad_case_is_quarantined_and_leaves_the_others_as_they_would_be(source, out, tmp_path):
    add_case(source, "good", seed=5)
    clean = prepare(source, tmp_path / "clean")
    for name, (damage, _) in BROKEN.items():
        damage(*add_case(source, name))
    cohort = prepare(source, out)
    rows = {row["case"]: row for row in table(out / "cases.csv")}
    for name, (_, cause) in BROKEN.items():
        assert rows[name]["state"] == "quarantined", rows[name]
        assert cause in rows[name]["reason"], rows[name]
        assert f"{name}.nii.gz" in rows[name]["reason"]
        assert rows[name]["remedy"]
    assert cohort.exit_code == 3
    assert cohort.recipe == clean.recipe
    assert [path.name for path in (out / "cases").iterdir()] == ["good.ome.zarr"]


def test_a_cohort_with_no_good_case_still_reports(source, out):
    add_case(source, "c")[0].write_bytes(b"")
    assert prepare(source, out).exit_code == 3


def test_a_result_past_the_size_limit_is_refused(source, out):
    add_case(source, "c")
    (outcome,) = prepare(source, out, spacing=0.01, intensity="hu").outcomes
    assert (outcome.state, outcome.run["category"]) == ("quarantined", "resources")
