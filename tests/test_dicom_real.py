"""The shared studies, and faults injected into them."""

import shutil
import tarfile

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from ctprep import jobs
from ctprep.engine.flow import Flow, Recovery
from ctprep.engine.hardware import Hardware
from ctprep.engine.prepare.kind import Prepare
from ctprep.engine.prepare.recipe import Recipe
from ctprep.engine.results_folder import ResultsFolder
from ctprep.storage.dicom.index import Index
from ctprep.storage.dicom.pixels import open_frames
from ctprep.storage.discovery.find import discover
from dicoms import NATIVE, hu_of, only, uid, write
from helpers import SHARED, needs_shared, prepare
from scipy import ndimage

pytestmark = [needs_shared, pytest.mark.usefixtures("inline"), pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("dicom")

    def unpack(name):
        if not (root / name).exists():
            with tarfile.open(SHARED / "dicom" / f"{name.partition('/')[0]}.tar.xz") as archive:
                archive.extractall(root, filter="data")
        return root / name

    return unpack


def slices_in(folder):
    return [pydicom.dcmread(path) for path in sorted(folder.iterdir()) if path.name != "DIRFILE"]


def pixels_and_lookups(case, slices, smooth=0):
    """Random source pixels, and the stored values at their world positions."""
    rng, image, pairs = np.random.default_rng(0), case.image[:], []
    for d in slices:
        y, x = rng.integers(d.Rows * 0.25, d.Rows * 0.75, (2, 300))
        row, column = np.reshape(d.ImageOrientationPatient, (2, 3))
        world = d.ImagePositionPatient + np.outer(y * d.PixelSpacing[0], column) + np.outer(x * d.PixelSpacing[1], row)
        index = np.linalg.solve(case.affine[:3, :3], (world - case.affine[:3, 3]).T)
        hu = ndimage.gaussian_filter(hu_of(d), smooth)
        pairs.append([hu[y, x], ndimage.map_coordinates(image, index, float, order=1, mode="nearest")])
    return np.concatenate(pairs, axis=1)


@pytest.mark.parametrize(
    ("name", "folder", "aside"),
    [
        ("hcc_006_liver", "103_liver_3_phase", ["one slice"]),
        ("cmb_crc_chest", "", []),
        ("crlm_1004", "", []),
        ("philips_phantom_study", "S2010", ["localiser", "screen capture"]),
        ("tiny_scout_and_axial", "CT5N", ["localiser"]),
    ],
)
def test_regular_studies_keep_every_pixel_in_its_place(study, out, name, folder, aside):
    case = only(study(name), out)[1]
    slices = slices_in(study(name) / folder)
    assert (case.image.shape[0], case.image[:].min() >= -1024) == (len(slices), True)
    np.testing.assert_allclose(*pixels_and_lookups(case, slices), atol=0.5)
    reasons = [c["why"] for c in jobs.inspect(study(name)).cases[0]["candidates"][1:]]
    assert all(words in reason for words, reason in zip(aside, reasons, strict=True))


def test_three_phases_in_one_series(study, out):
    cohort, slices = (
        prepare(study("hcc_011_three_phases"), out, **NATIVE, all_series=True),
        slices_in(study("hcc_011_three_phases")),
    )
    assert [outcome.columns["phase"] for outcome in cohort.outcomes] == ["arterial", "late_arterial", "portal_venous"]
    for number, case in enumerate(cohort, 1):
        own = [d for d in slices if d.AcquisitionNumber == number]
        assert case.image.shape[0] == len(own)
        np.testing.assert_allclose(*pixels_and_lookups(case, own), atol=0.5)
    for phase, order in (("arterial", 1), (2, 2), ("portal", 3)):
        (row,) = jobs.inspect(study("hcc_011_three_phases"), phase=phase).cases
        assert row["candidates"][0]["series"] == f"series 4, pass {order} of 3"


def test_the_tilted_uneven_head(study, out):
    case = only(study("ge_head_tilt_uneven"), out, spacing=0.5, crop=True)[1]
    np.testing.assert_array_equal(case.affine[:3, :3], 0.5 * np.eye(3)[::-1])
    pixels, found = pixels_and_lookups(case, slices_in(study("ge_head_tilt_uneven"))[1:-1])
    assert (np.median(np.abs(pixels - found)) < 2, np.corrcoef(pixels, found)[0, 1] > 0.999) == (True, True)


def test_the_sarcoma_equals_its_nifti(study, out):
    case = only(study("sts_002_ct_pet_mr"), out)[1]
    image, mask = (sitk.ReadImage(SHARED / "nifti/sts_002" / f"{name}.nii.gz") for name in ("image", "mask"))
    np.testing.assert_array_equal(case.image[:], sitk.GetArrayFromImage(image))
    np.testing.assert_allclose(case.affine[:3, 3], image.GetOrigin(), atol=1e-3)
    ours, theirs = case.mask("GTV_Mass_CT"), sitk.GetArrayFromImage(mask) > 0
    assert 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()) >= 0.98
    reasons = [c["why"] for c in jobs.inspect(study("sts_002_ct_pet_mr")).cases[0]["candidates"][1:]]
    assert sorted(reasons) == ["its modality is MR, not CT", "its modality is PT, not CT"]


@pytest.mark.parametrize(
    ("name", "reference"), [("liver_3slice_seg", "liver_seg.nrrd"), ("siemens_jpeg2000", "example_seg_dicom.nii.gz")]
)
def test_labelled_studies_equal_simpleitks_reading(study, out, name, reference):
    case = only(study(name), out)[1]
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(study(name) / "ct"))
    labels = sitk.Resample(
        sitk.ReadImage(study(name) / "reference" / reference), image, interpolator=sitk.sitkNearestNeighbor
    )
    hu = sitk.GetArrayFromImage(image)
    np.testing.assert_array_equal(case.image[:], np.where(hu == -3024, -1000, hu))
    np.testing.assert_array_equal(case.labels[:], sitk.GetArrayFromImage(labels))


def test_a_lost_intercept_does_not_hide_behind_padding(study, source, out):
    slices = real_series(study("crlm_1004"), 1)
    for d in slices:
        del d.RescaleIntercept
    write(source, slices)
    assert "intercept is wrong" in only(source, out)[0].reason


def test_the_tilted_series_with_a_lost_slice(study):
    notes = "".join(discover(study("siemens_missing_slice/ct")).cases[0].scans[0].header()[1])
    assert ("15.5°" in notes, "missing slice" in notes) == (True, True)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("siemens_bolus_monitoring", "one position"),
        ("enhanced_ct_perfusion", "perfusion map"),
        ("reformat_slices", "one slice"),
        ("tiny_multiframe_phantom", "not HU"),
        ("transfer_syntaxes", "one slice"),
    ],
)
def test_what_is_no_ct_volume(study, out, name, cause):
    outcome, _ = only(study(name), out)
    assert (outcome.state, cause in outcome.reason) == ("quarantined", True)


def test_seven_transfer_syntaxes_decode_alike(study):
    (listing,) = Index().read([[str(path) for path in study("transfer_syntaxes").glob("*/*")]])
    expected = pydicom.dcmread(study("transfer_syntaxes") / "explicit_le/CTImage.dcm").pixel_array
    assert len(listing.frames) == 7
    for frame in listing.frames:
        with open(listing.path(frame["file"]), "rb") as file:
            stored = open_frames(file.read(), frame["offset"], listing.part(frame).encoding)(0)
        np.testing.assert_array_equal(stored, expected)


def _drop(keyword):
    return lambda slices: delattr(slices[2], keyword)


def _set(**tags):
    return lambda slices: [d.update(tags) for d in slices]


def _corrupt(syntax):
    def inject(slices):
        slices[2].file_meta.TransferSyntaxUID = syntax
        slices[2].PixelData = pydicom.encaps.encapsulate([slices[2].PixelData[:999] + b"\xff\xd9"])
        slices[2]["PixelData"].VR = "OB"

    return inject


def _cut(slices):
    slices[2].PixelData = slices[2].PixelData[:1000]


def _hole(slices):
    del slices[2:5]


def _blank(slices):
    for d in slices:
        d.PixelData = b"\0\4" * (d.Rows * d.Columns)


FAULTS = {
    "missing_metadata": [
        *map(_drop, ["ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"]),
        _set(ImagePositionPatient=[1, 2]),
        _set(RescaleSlope=0),
    ],
    "modality_mismatch": [_set(Modality=modality) for modality in ("MR", "PT", "US", "NM", "OT")],
    "excluded_candidate": [
        *(_set(ImageType=["DERIVED", "SECONDARY", kind]) for kind in ("LOCALIZER", "SCREEN SAVE", "MIP", "CBF")),
        _set(ImagePositionPatient=[0, 0, 0]),
    ],
    "out_of_candidate": ["s9", "s0", "", "1.2.840.1", "../s2"],
    "conversion_failure": [
        _cut,
        *map(_corrupt, ["1.2.840.10008.1.2.4." + end for end in ("70", "80", "90", "100")]),
    ],
    "quality_control": [
        _set(PixelSpacing=[0, 0]),
        _set(PixelSpacing=[900, 900]),
        _set(RescaleIntercept=3000),
        _hole,
        _blank,
    ],
}
CONFIGURATIONS = [Recovery(False, False, False), Recovery(True, True, False), Recovery()]
RECIPE = Recipe(
    spacing=3,
    intensity="hu",
    knots=None,
    calibration=None,
    interpolation="linear",
    crop=True,
    classes={},
    structures={},
)


class Scripted:
    """Its first answer is given. After that it takes what is on offer."""

    name = "scripted"

    def __init__(self, *answers):
        self.answers = list(answers)

    def choose(self, view, choices, feedback):
        return self.answers.pop(0) if self.answers else {"series": choices["series"][0]}


def run(source, out, policy, recovery):
    (case,) = discover(source).cases
    out.mkdir()
    return Flow(Prepare({}, Hardware(), recipe=RECIPE), policy, recovery).run(ResultsFolder(out), case)


def real_series(folder, number):
    slices, series_uid = [pydicom.dcmread(path) for path in sorted(folder.iterdir())[:8]], uid()
    for d in slices:
        d.update({"SeriesNumber": number, "SeriesInstanceUID": series_uid, "SOPInstanceUID": uid()})
    return slices


def test_sixty_faults(study, tmp_path):
    """Series 1 has the fault and is the scripted choice. Series 2 is sound, or has the fault too."""
    recovered, quarantined = [0, 0, 0], [0, 0, 0]
    cohorts = study("sts_002_ct_pet_mr/ct"), study("crlm_1004")
    faults = [(category, fault) for category, five in FAULTS.items() for fault in five]
    for number, (category, fault) in enumerate(faults):
        for recoverable in (True, False):
            folder, is_decision = tmp_path / "case", isinstance(fault, str)
            shutil.rmtree(folder, ignore_errors=True)
            for n in (1, 2):
                slices = real_series(cohorts[(number + recoverable) % 2], n)
                if n == 1 or not recoverable:
                    (_blank if is_decision else fault)(slices) if not (is_decision and recoverable) else None
                write(folder / "in" / str(n), slices)
            for n, recovery in enumerate(CONFIGURATIONS):
                policy = Scripted({"series": fault if is_decision else "s1"})
                outcome = run(folder / "in", folder / f"out{n}", policy, recovery)
                assert outcome.state != "failed_system", outcome.run
                assert outcome.is_complete == (folder / f"out{n}" / "cases").exists()
                assert outcome.run["policy_calls"] <= 2
                if outcome.is_complete:
                    assert is_decision or outcome.columns["series"] == "series 2"
                    by_expert = category in ("missing_metadata", "excluded_candidate")
                    assert outcome.state == ("complete_fallback" if by_expert else "complete_agent")
                elif recoverable:
                    assert outcome.run["category"] == category
                recovered[n] += recoverable and outcome.is_complete
                quarantined[n] += not recoverable and outcome.state == "quarantined"
    assert (recovered, quarantined) == ([0, 20, 30], [30, 30, 30])


@pytest.mark.parametrize(
    ("answers", "state", "calls"),
    [
        (["s1"], "complete_agent", 2),
        (["s1", {"series": 1}], "complete_fallback", 2),
        ([{"series": " S1 ", "confidence": 0.1}], "complete_agent", 1),
        ([{"quarantine": "unsure"}], "quarantined", 1),
    ],
)
def test_a_malformed_choice_is_corrected_once(study, source, out, answers, state, calls):
    write(source, real_series(study("sts_002_ct_pet_mr/ct"), 1))
    outcome = run(source, out, Scripted(*answers), Recovery())
    assert (outcome.state, outcome.run["policy_calls"]) == (state, calls)
