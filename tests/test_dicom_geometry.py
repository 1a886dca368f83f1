"""Generated series: every way of writing one volume must give that volume."""

import copy

import imagecodecs
import numpy as np
import pydicom
import pytest
from dicoms import NATIVE, assert_is_the_field, encode, enhanced, hu_of, joined, only, put, scans_in, series, uid, write
from helpers import prepare
from pydicom import uid as syntaxes
from pydicom.fileset import FileSet
from scipy.spatial.transform import Rotation

pytestmark = pytest.mark.usefixtures("inline")
COS, SIN = np.cos(0.3), np.sin(0.3)
GEOMETRIES = {
    "axial": {},
    "feet first": {"orientation": (-1, 0, 0, 0, 1, 0)},
    "prone": {"orientation": (-1, 0, 0, 0, -1, 0)},
    "on the side": {"orientation": (0, 1, 0, -1, 0, 0)},
    "coronal": {"orientation": (1, 0, 0, 0, 0, -1)},
    "sagittal": {"orientation": (0, 1, 0, 0, 0, -1)},
    "descending": {"steps": (-2.5,) * 11, "SpacingBetweenSlices": -7},
    "tilted": {"orientation": (1, 0, 0, 0, COS, -SIN), "along": (0, 0, 1)},
    "falsely tagged as tilted": {"GantryDetectorTilt": 20},
    "uneven": {"steps": (3,) * 6 + (6,) * 5},
    "tilted and uneven": {"orientation": (1, 0, 0, 0, COS, SIN), "along": (0, 0, 1), "steps": (4, 4, 4, 1, 7, 7, 7)},
    "unsigned": {"PixelRepresentation": 0, "BitsStored": 12, "HighBit": 11},
    "derived": {"ImageType": ["DERIVED", "SECONDARY"], "RescaleType": "US"},
    "saved as a capture": {"SOPClassUID": syntaxes.SecondaryCaptureImageStorage},
}


@pytest.mark.parametrize("spacing", ["native", 1.1])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_right_in_world_space(source, out, name, spacing):
    slices = series(**GEOMETRIES[name])
    write(source, slices)
    assert_is_the_field(only(source, out, spacing=spacing)[1], slices)


@pytest.mark.parametrize("seed", range(12))
def test_any_orientation_order_and_rescale(source, out, seed):
    rng = np.random.default_rng(seed)
    row, column, normal = Rotation.random(random_state=seed).as_matrix()
    steps = rng.uniform(2, 2.9, 11) if seed % 2 else (rng.uniform(1, 4),) * 11
    slices = series(steps, orientation=(*row, *column), along=normal + rng.uniform(-0.4, 0.4) * column, offset=500)
    for d, number in zip(slices, rng.permutation(12), strict=True):
        hu = hu_of(d)
        d.RescaleSlope, d.RescaleIntercept = rng.choice([0.25, 0.5, 1]), int(rng.integers(-2000, 0))
        d.InstanceNumber = int(number) if seed % 3 else None
        put(d, hu)
    shuffled = [slices[n] for n in rng.permutation(12)]
    write(source, [enhanced(shuffled)] if seed % 4 == 3 else shuffled)
    assert_is_the_field(only(source, out, spacing=1.0)[1], slices, offset=500)


def test_rounded_positions_are_regular_and_keep_their_voxels(source, out):
    slices = series((0.625,) * 40, origin=(-9, -12, -14.04))
    for d in slices:
        d.ImagePositionPatient = np.round(d.ImagePositionPatient, 1).tolist()
    write(source, slices)
    outcome, case = only(source, out)
    np.testing.assert_array_equal(case.image[:], [hu_of(d) for d in slices])
    assert (outcome.notes, case.image.dtype) == ([], np.int16)


def test_a_full_size_multi_frame(source, out):
    slices = series((1.0,) * 119, size=(512, 512), spacing=(0.4, 0.3))
    write(source, [enhanced(slices[::-1])])
    np.testing.assert_array_equal(only(source, out)[1].image[:], [hu_of(d) for d in slices])


@pytest.mark.parametrize("lost", [1, 5, 10])
def test_one_lost_slice_is_interpolated_and_recorded(source, out, lost):
    slices = series()
    write(source, slices[:lost] + slices[lost + 1 :])
    outcome, case = only(source, out)
    assert outcome.review == [f"series 2: a missing slice was interpolated after slice {lost} of 11"]
    assert case.image.shape[0] == 12
    assert_is_the_field(case, slices, atol=1)


def test_thin_and_thick_sections_are_one_volume(source):
    slices = series((0.625,) * 15 + (5.3125,) + (10,) * 5 + (5.3125,) + (0.625,) * 15, SliceThickness=0.625)
    for d in slices[16:22]:
        d.SliceThickness = 10
    write(source, slices)
    (scan,) = scans_in(source)
    positions = scan.grid.world([(k, 0, 0) for k in range(len(slices))])
    np.testing.assert_allclose(positions, [d.ImagePositionPatient for d in slices], atol=1e-6)
    assert scan.notes == ("series 2: uneven steps of 0.625 to 10 mm were interpolated from the true positions",)


@pytest.mark.parametrize("lost", [(5, 6), (1, 2, 3), (8, 9, 10, 12, 13, 14), (3, 7, 11, 15)])
def test_a_hole_is_quarantined(source, out, lost):
    write(source, [d for n, d in enumerate(series((2.5,) * 19)) if n not in lost])
    assert "slices are missing" in only(source, out)[0].reason


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ImagePositionPatient": [-6, -12, -1.5]}, "do not lie along one line"),
        ({"ImagePositionPatient": None}, "005.dcm"),
        ({"RescaleIntercept": None}, "005.dcm"),
        ({"RescaleSlope": 0}, "RescaleSlope"),
    ],
)
def test_one_wrong_slice_is_never_used(source, out, change, cause):
    slices = series()
    slices[5].update(change)
    write(source, slices)
    assert cause in only(source, out)[0].reason


@pytest.mark.parametrize(
    ("stored", "declared", "intercept"),
    [(-2000, -2000, -1024), (-2000, None, -1024), (-1024, -2000, -1024), (-1500, -1500, 0), (-32768, -32768, -1024)],
)
def test_padding_is_air(source, out, stored, declared, intercept):
    slices = series(RescaleIntercept=intercept)
    expected = np.array([hu_of(d) for d in slices])
    rim = np.hypot(*(np.indices((20, 26)) - [[[9.5]], [[12.5]]])) > 11
    for d in slices:
        d.PixelData = np.where(rim, stored, d.pixel_array).astype("<i2").tobytes()
        if declared:
            d.add_new("PixelPaddingValue", "US", declared % 65536)
    write(source, slices)
    np.testing.assert_array_equal(only(source, out)[1].image[:], np.where(rim, -1000, expected))


def test_a_padding_value_of_water_spares_the_patient(source, out):
    slices = series(RescaleIntercept=0)
    expected = np.array([hu_of(d) for d in slices])
    expected[:, 10, 10] = 0
    expected[:6, :, :2] = expected[:6, :, -2:] = 0
    for d, hu in zip(slices, expected, strict=True):
        d.add_new("PixelPaddingValue", "SS", 0)
        put(d, hu)
    write(source, slices)
    expected[:6, :, :2] = expected[:6, :, -2:] = -1000
    np.testing.assert_array_equal(only(source, out)[1].image[:], expected)


SYNTAXES = [
    getattr(syntaxes, name)
    for name in (
        *("ImplicitVRLittleEndian", "ExplicitVRBigEndian", "DeflatedExplicitVRLittleEndian", "RLELossless"),
        *("JPEGLosslessSV1", "JPEGLossless", "JPEGLSLossless", "JPEG2000Lossless", "JPEG2000", "HTJ2KLossless"),
    )
]


@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_lossless_syntaxes_and_their_truncation(source, out, syntax):
    slices = series(RescaleIntercept=0, size=(40, 44))
    expected = [hu_of(d) for d in slices]
    for d in slices:
        encode(d, syntax)
    paths = write(source, slices)
    np.testing.assert_array_equal(only(source, out)[1].image[:], expected)
    paths[11].write_bytes(paths[11].read_bytes()[:-60])
    outcome, _ = only(source, out.with_name("cut"))
    assert (outcome.state, "011.dcm" in outcome.reason, "again" in outcome.remedy) == ("quarantined", True, True)


@pytest.mark.parametrize("length", [133, 200, 420, 600, 800, 1000, 1500])
def test_a_slice_cut_anywhere_is_named(source, out, length):
    path = write(source, series())[0]
    path.write_bytes(path.read_bytes()[:length])
    outcome, _ = only(source, out)
    assert "000.dcm" in outcome.reason
    assert "truncated" in outcome.reason


def test_an_empty_slice_is_named_too(source, out):
    write(source, series())[4].write_bytes(b"")
    assert "004.dcm" in only(source, out)[0].review[0]


def test_a_missing_decoder_names_the_file_and_the_fix(source, out, monkeypatch):
    slices = series()
    encode(slices[3], syntaxes.JPEGLSLossless)
    write(source, slices)
    monkeypatch.setattr(imagecodecs, "JPEGLS", type("Absent", (), {"available": False}))
    outcome, _ = only(source, out)
    assert ("003.dcm" in outcome.reason, "pip install" in outcome.remedy) == (True, True)
    slices[3].file_meta.TransferSyntaxUID = syntaxes.MPEG2MPML
    write(source, slices)
    outcome, _ = only(source, out)
    assert ("003.dcm" in outcome.reason, "uncompressed" in outcome.remedy) == (True, True)


def test_copies_and_a_localiser_are_left_out(source, out):
    slices = series()
    renamed, recoded = copy.deepcopy(slices[2]), copy.deepcopy(slices[3])
    renamed.SOPInstanceUID, renamed.InstanceNumber = uid(), 99
    encode(recoded, syntaxes.RLELossless)
    scouts = series((), orientation=(1, 0, 0, 0, 0, -1)) + series((), ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write(source, joined(slices, [renamed, recoded], scouts))
    cut = write(source / "again", slices)[7]
    cut.write_bytes(cut.read_bytes()[:-9])
    outcome, case = only(source, out)
    assert_is_the_field(case, slices)
    assert all(words in "".join(outcome.notes) for words in ("13 exact copies", "localiser", "does not belong"))


def test_a_near_copy_is_not_dropped(source, out):
    slices = series(size=(100, 100))
    other = copy.deepcopy(slices[4])
    other.PixelData = b"\1\1" + other.PixelData[2:]
    write(source, [*slices, other])
    assert "different images at one position" in only(source, out)[0].reason


def two_passes(kind):
    shift = 1.0 if "offset" in kind else 1.25 if "halfway" in kind else 0
    a, b = series(), series((2.5,) * (11 if "alternating" in kind else 9), offset=50, origin=(-9, -12, -14 + shift))
    for n, one in enumerate((a, b)):
        for k, d in enumerate(one):
            if "acquisition" in kind:
                d.AcquisitionNumber = 1 + (3 * n + k // 4 if "stepping" in kind else n)
            d.AcquisitionTime = f"10{n:02}{k:02}" if "time" in kind else None
            d.ConvolutionKernel = ["B30f", "B70f"][n] if "kernel" in kind else None
            d.TemporalPositionIdentifier = 1 + n * ("temporal" in kind)
            d.InstanceNumber = 2 * k + n if "alternating" in kind else k + 100 * n * ("instance" in kind)
    return a, b


@pytest.mark.parametrize(
    "kind",
    [
        *("acquisition", "stepping acquisition", "offset acquisition", "halfway acquisition", "time", "offset time"),
        *("instance", "offset instance", "alternating", "kernel", "temporal", "multi-frame temporal"),
    ],
)
def test_passes_in_one_series_become_candidates(source, out, kind):
    a, b = two_passes(kind)
    slices = joined(a, b)
    write(source, [enhanced(slices)] if "multi-frame" in kind else slices[::-1])
    cases = sorted(prepare(source, out, **NATIVE, all_series=True), key=lambda case: case.image[0, 0, 0])
    assert len(cases) == 2
    assert_is_the_field(cases[0], a)
    assert_is_the_field(cases[1], b, offset=50)


def stop(first, count, offset=0, **tags):
    """Slices of one volume, from its slice `first`."""
    return series((2.5,) * (count - 1), origin=(-9, -12, -14 + 2.5 * first), offset=offset, **tags)


def assert_passes(source, out, slices, expected, step=50):
    """`expected` has the slices of each pass, whose offset is `step` more than that of the one before."""
    for number, d in enumerate(slices, 1):
        d.InstanceNumber = number
    write(source, joined(slices))
    cases = sorted(prepare(source, out, **NATIVE, all_series=True), key=lambda case: case.image[0, 0, 0])
    assert [len(case.image[:]) for case in cases] == list(map(len, expected))
    for n, (case, own) in enumerate(zip(cases, expected, strict=True)):
        assert_is_the_field(case, own, offset=step * n)


@pytest.mark.parametrize("tag", ["NominalPercentageOfCardiacPhase", "AcquisitionTime"])
@pytest.mark.parametrize("beds", [2, 3])
def test_moments_at_several_stops_of_the_couch_are_not_mixed(source, out, tag, beds):
    def at(bed, moment):
        value = 20 * moment if "Phase" in tag else f"10{bed:02}{moment:02}"
        return stop(4 * bed, 4, 50 * moment, AcquisitionNumber=bed + 1, **{tag: value})

    slices = [d for bed in range(beds) for moment in range(3) for d in at(bed, moment)]
    assert_passes(source, out, slices, [stop(0, 4 * beds)] * 3)


def test_a_longer_pass_does_not_go_on_from_an_earlier_short_one(source, out):
    stops = [(0, 0), (0, 1), (1, 1), (2, 1), (0, 2), (1, 2), (2, 2)]
    slices = [d for n, (bed, own) in enumerate(stops) for d in stop(4 * bed, 4, 50 * own, AcquisitionNumber=n)]
    assert_passes(source, out, slices, [stop(0, 4), stop(0, 12), stop(0, 12)])


@pytest.mark.parametrize("shared", [1, 2])
def test_acquisitions_that_meet_in_a_seam_are_one_volume(source, out, shared):
    slices = stop(0, 8, AcquisitionNumber=1) + stop(8 - shared, 8, AcquisitionNumber=2, KVP=100)
    assert_passes(source, out, slices, [stop(0, 16 - shared)])


def test_passes_of_many_rotations_stay_apart_whatever_their_voltages(source, out):
    short = [d for n in range(3) for d in stop(7 + 8 * n, 8, AcquisitionNumber=n, KVP=(120, 140, 120)[n])]
    long = [d for n in range(4) for d in stop(8 * n, 8, 250, AcquisitionNumber=3 + n, KVP=140 if n < 2 else 120)]
    assert_passes(source, out, short + long, [stop(7, 24), stop(0, 32)], step=250)


def test_the_slice_where_the_couch_turns_goes_with_its_own_pass(source, out):
    there, back = stop(0, 8), stop(0.5, 8, 50)
    assert_passes(source, out, there + back[::-1], [there, back])


@pytest.mark.parametrize("turn", ["first", "second", "unknown"])
def test_a_slice_that_keeps_the_step_of_both_passes_goes_by_its_time_or_with_neither(source, out, turn):
    there, back = stop(0, 8 + (turn != "second")), stop(0, 8 + (turn == "second"), 50)
    for n, d in enumerate(there + back[::-1] if turn != "unknown" else ()):
        d.AcquisitionTime = f"10{int(n >= len(there)):02}{n:02}"
    assert_passes(source, out, there + back[::-1], [there[:8] if turn == "unknown" else there, back])


def test_a_pass_that_covers_part_of_its_series_says_so(source, out):
    later = stop(11, 9, 50, AcquisitionNumber=2, AcquisitionTime="101610")
    write(source, joined(stop(0, 12, AcquisitionNumber=1, AcquisitionTime="101500"), later))
    assert "covers 28 of the series' 48 mm" in only(source, out)[0].review[0]


def test_a_key_image_and_a_resend_in_another_syntax_are_dropped(source, out):
    slices, again = series(), series()
    for d in again:
        d.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    write(source, joined(slices, again, stop(4, 1, 9, ImageType=["DERIVED", "SECONDARY"])))
    assert_is_the_field(only(source, out)[1], slices)


def test_a_slice_without_the_slope_that_the_others_have_is_quarantined(source, out):
    slices = series(RescaleSlope=0.5)
    del slices[3].RescaleSlope
    write(source, slices)
    assert "003.dcm" in only(source, out)[0].reason


def test_passes_that_nothing_tells_apart_are_quarantined(source, out):
    write(source, joined(*two_passes("")))
    assert "nothing in their headers" in only(source, out)[0].reason


def test_any_file_names_no_preamble_and_several_patients_in_a_folder(source, out):
    first, second = series(), series(offset=9, PatientID="other")
    write(source, first, "I{}")
    for n, d in enumerate(second):
        del d.file_meta
        pydicom.dcmwrite(source / f"x{n}", d, implicit_vr=True, little_endian=True)
    (source / "viewer.bin").write_bytes(b"\x08\0" + bytes(range(256)) * 9)
    (source / "README").write_text("exported")
    (source / "empty").touch()
    directory = FileSet()
    directory.add(first[0])
    directory.write(source / "disc")
    cases = sorted(prepare(source, out, **NATIVE), key=lambda case: case.image[0, 0, 0])
    assert len(cases) == len(prepare(source, out, **NATIVE).outcomes) == 2
    assert_is_the_field(cases[0], first)
    assert_is_the_field(cases[1], second, offset=9)
