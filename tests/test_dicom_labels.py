"""SEG objects and structure sets of shapes with a known inside, through a whole run."""

import highdicom
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_labels import blocks, seg, squares, structure_set
from dicoms import centres, item, joined, only, series, uid, write
from helpers import prepare, save
from pydicom import uid as uids

pytestmark = [pytest.mark.usefixtures("inline"), pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"omit_empty_frames": False},
        {"kind": "FRACTIONAL"},
        {"kind": "FRACTIONAL", "transfer_syntax_uid": uids.RLELossless},
    ],
)
def test_overlapping_segments_are_stored_whole_and_their_series_wins(source, out, options):
    slices, masks = series(), blocks()
    write(source / "ct", slices)
    write(source / "longer", series((2.5,) * 20, SeriesNumber=3))
    write(source / "seg", [seg(slices, masks, **options)] * 2)
    case = only(source, out)[1]
    assert sorted(case.classes.values()) == ["Dot", "Liver", "Tumor"]
    for n, name in enumerate(("Liver", "Tumor", "Dot")):
        np.testing.assert_array_equal(case.mask(name), masks[..., n])


def test_a_label_map(source, out):
    slices, labels = series(), (blocks() * [1, 2, 3]).max(axis=-1).astype(np.uint8)
    write(source, [*slices, seg(slices, labels, kind="LABELMAP")])
    np.testing.assert_array_equal(only(source, out)[1].mask("Tumor"), labels == 2)


@pytest.mark.parametrize("turn", ["flipped", "transposed", "coronal", "finer", "cropped"])
def test_a_seg_on_a_grid_of_its_own(source, out, turn):
    slices, mask = series(), blocks()[..., 1]
    steps = np.array([[0, 0, 0.75, -9], [0, 1.25, 0, -12], [2.5, 0, 0, -14], [0, 0, 0, 1]])
    volume = highdicom.Volume(mask, steps, "PATIENT", frame_of_reference_uid=slices[0].FrameOfReferenceUID)
    halved = steps @ [[0.5, 0, 0, -0.25], [0, 0.5, 0, -0.25], [0, 0, 0.5, -0.25], [0, 0, 0, 1]]
    volume = {
        "flipped": volume[:, ::-1],
        "transposed": volume.permute_spatial_axes([0, 2, 1]),
        "coronal": volume.permute_spatial_axes([1, 0, 2]),
        "finer": highdicom.Volume(np.kron(mask, np.ones((2, 2, 2), np.uint8)), halved, "PATIENT"),
        "cropped": volume[2:9, 3:12, 10:],
    }[turn]
    write(source, [*slices, seg(slices, volume, ["Tumor"])])
    np.testing.assert_array_equal(only(source, out)[1].mask("Tumor"), mask)


def test_a_seg_finds_its_pass_and_names_stay_apart_and_private(source, out):
    first, second = series((2.5,) * 15, AcquisitionNumber=1), series(AcquisitionNumber=2, offset=30)
    slices = joined(first, second)
    write(source, [*slices, seg(second, blocks(), ["Lesion", "lesion", "GTV Quixote 20190314"])])
    outcome, case = only(source, out)
    assert outcome.columns["series"] == "series 2, pass 2 of 2"
    assert sorted(case.classes.values()) == ["GTV x x", "Lesion", "Lesion_2"]


def test_structures_that_differ_only_by_date_stay_apart(source, out):
    write(source, [*(slices := series()), seg(slices, blocks(), ["GTV 12/03/2021", "GTV 15/04/2021", "x"])])
    assert sorted(only(source, out)[1].classes.values()) == ["GTV x", "GTV x 2", "x"]


def test_a_segment_that_is_only_numbered_is_named_by_its_code(source, out):
    labels = seg(slices := series(), blocks(), ["Segment_1", "Segment_2", "Dot"])
    labels.SegmentSequence[0].SegmentedPropertyTypeCodeSequence = [item(CodeMeaning="Liver")]
    write(source, [*slices, labels])
    assert sorted(only(source, out)[1].classes.values()) == ["Dot", "Liver", "Segment_2"]


def test_labels_of_another_series_are_not_borrowed(source, out):
    write(source, [*series(), seg(series(FrameOfReferenceUID=uid()), blocks())])
    outcome, case = only(source, out)
    assert (case.labels, "not in the input" in outcome.review[0]) == (None, True)


def test_a_seg_beside_its_image_is_quarantined(source, out):
    slices = series()
    labels = seg(slices, blocks())
    for frame in labels.PerFrameFunctionalGroupsSequence:
        frame.PlanePositionSequence[0].ImagePositionPatient[0] += 40
    write(source, [*slices, labels])
    assert "outside the image" in only(source, out)[0].reason


def circle(x, y, z, radius):
    angles = np.linspace(0, 2 * np.pi, 400, endpoint=False)
    return np.column_stack([x + radius * np.cos(angles), y + radius * np.sin(angles), np.full(400, z)])


@pytest.mark.parametrize("geometry", [{}, {"orientation": (-1, 0, 0, 0, -1, 0), "origin": (9, 12, -14)}])
def test_contours_with_holes_islands_and_overlaps(source, out, geometry):
    slices, levels = series(**geometry), (-9, -6.5, -4)
    regions = {
        "ring": [circle(0.1, 0.2, z, radius) for z in levels for radius in (4.3, 7.7, 1.9)],
        "pair": [circle(x, 0.2, 1, 4.3) for x in (-2.1, 2.3, 2.3)],
        "wide": [circle(0, 0, 13.5, 99)],
        "isocentre": [np.zeros((1, 3))],
    }
    write(source, [*slices, structure_set(slices, regions)])
    case = only(source, out)[1]
    x, y, z = np.moveaxis(centres(case), -1, 0)
    radius = np.hypot(x - 0.1, y - 0.2)
    assert sorted(case.classes.values()) == ["pair", "ring", "wide"]
    ring = np.isin(z, levels) & ((radius < 1.9) | ((radius > 4.3) & (radius < 7.7)))
    np.testing.assert_array_equal(case.mask("ring"), ring)
    pair = (z == 1) & (np.minimum(np.hypot(x + 2.1, y - 0.2), np.hypot(x - 2.3, y - 0.2)) < 4.3)
    np.testing.assert_array_equal(case.mask("pair"), pair)
    np.testing.assert_array_equal(case.mask("wide"), z == 13.5)


@pytest.mark.parametrize("kind", ["SEG", "RTSTRUCT"])
@pytest.mark.parametrize("share", [0.3, 0.6, 0.8, 0.99])
def test_truncated_labels_are_never_used(source, out, kind, share):
    slices = series()
    regions = {"a": [circle(0, 0, z, 5) for z in (-9, -6.5, -4)]}
    write(source / "ct", slices)
    (path,) = write(source / "labels", [seg(slices, blocks()) if kind == "SEG" else structure_set(slices, regions)])
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    cohort = prepare(source, out, spacing="native", intensity="hu")
    assert all(case.labels is None for case in cohort)
    assert any("000.dcm" in outcome.reason for outcome in cohort.quarantined)


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd"])
def test_a_mask_file_beside_a_dicom_folder(source, out, ending):
    mask = blocks()[..., 1]
    for name in "ab":
        write(source / name / "dicom", series(study=name))
    image = sitk.GetImageFromArray(mask)
    image.SetSpacing((0.75, 1.25, 2.5))
    image.SetOrigin((-9, -12, -14))
    sitk.WriteImage(sitk.DICOMOrient(image, "RAI"), source / "a" / f"mask{ending}")
    save(source / "b" / "mask.nii.gz", mask)
    cohort = prepare(source, out, spacing="native", intensity="hu", crop=False)
    (labels,) = [case.labels for case in cohort if case.labels is not None]
    np.testing.assert_array_equal(labels[:], mask)
    assert [o.reason.rpartition("sources.csv)")[2] for o in cohort.quarantined] == [
        ": this mask has no image",
        " could be its mask",
    ]


def test_a_file_on_a_series_grid_is_its_mask_by_any_name_unless_it_is_a_scan(source, out):
    write(source / "dicom", series())
    windowed = blocks()[..., 0] * np.uint8(100) + blocks()[..., 1] * np.uint8(50)
    for name, array in (("GTV_PET", blocks()[..., 1]), ("windowed", windowed)):
        image = sitk.GetImageFromArray(array)
        image.SetSpacing((0.75, 1.25, 2.5))
        image.SetOrigin((-9, -12, -14))
        sitk.WriteImage(image, source / f"{name}.nii.gz")
    (study,) = cohort = prepare(source, out, spacing="native", intensity="hu", crop=False)
    assert [outcome.case for outcome in cohort.quarantined] == ["windowed"]
    np.testing.assert_array_equal(study.labels[:], blocks()[..., 1])


def labelled_slices(case, name):
    return np.flatnonzero(case.mask(name).any(axis=(1, 2))).tolist()


def test_seeds_stay_on_their_slices_and_a_long_couch_is_clipped(source, out):
    regions = {"seeds": squares(1, 4, 7, 10, x=1.3), "sparse": squares(1, 4, 7, 10), "couch": squares(*range(-30, 3))}
    write(source, [*(slices := series()), structure_set(slices, regions)])
    outcome, case = only(source, out)
    assert [labelled_slices(case, name) for name in regions] == [[1, 4, 7, 10], list(range(12)), [0, 1, 2]]
    assert ("3 slices apart" in outcome.review[0], "30 planes of couch" in outcome.review[1]) == (True, True)


def test_a_correction_under_the_same_uid_is_kept_in_a_fixed_order(source, out):
    write(source, slices := series())
    first, second = (structure_set(slices, {"gtv": squares(k)}) for k in (2, 5))
    second.update({key: first.get(key) for key in ("SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID")})
    for folder, labels in (("a", first), ("b", second), ("c", first)):
        write(source / folder, [labels])
    case = only(source, out)[1]
    assert {name: labelled_slices(case, name) for name in case.classes.values()} == {"gtv": [2], "gtv_2": [5]}


def test_a_shared_frame_of_reference_lends_no_labels_to_another_patient(source, out):
    write(source, [*series(PatientID="someone else"), structure_set(series(), {"gtv": squares(2)})])
    cohort = prepare(source, out, spacing="native", intensity="hu")
    assert (cohort[0].labels, "not in the input" in cohort.quarantined[0].reason) == (None, True)


def test_a_segment_is_not_spread_over_the_thickness_of_overlapping_slices(source, out):
    masks = np.zeros((12, 20, 26, 1), np.uint8)
    masks[[2, 9], 4:8, 4:8] = 1
    labels = seg(slices := series(SliceThickness=5), masks, ["nodule"])
    labels.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].pop("SpacingBetweenSlices", None)
    write(source, [*slices, labels])
    assert labelled_slices(only(source, out)[1], "nodule") == [2, 9]


def test_one_frame_of_a_coarser_series_keeps_its_thickness(source, out):
    masks = np.zeros((4, 20, 26, 1), np.uint8)
    masks[1, 4:8, 4:8] = 1
    labels = seg(series((7.5,) * 3, SliceThickness=7.5), masks, ["nodule"])
    labels.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].pop("SpacingBetweenSlices", None)
    write(source, [*series(), labels])
    assert labelled_slices(only(source, out)[1], "nodule") == [2, 3, 4]


def test_labels_that_lie_beyond_the_scan_are_refused_despite_empty_frames(source, out):
    masks = np.zeros((30, 20, 26, 2), np.uint8)
    masks[20:25, 4:8, 4:8, 0] = 1
    write(source, [*series(), seg(series((2.5,) * 29), masks, ["liver", "unused"], omit_empty_frames=False)])
    assert "beyond the scan" in only(source, out)[0].reason
