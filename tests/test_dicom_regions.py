"""Each region of a SEG or RTSTRUCT is matched to its scan, placed and drawn on its own."""

import highdicom
import numpy as np
import pytest
from ctprep.storage.dicom.labels.polygons import Polygon, fill, snap
from ctprep.storage.errors import Doubt
from dicom_labels import blocks, seg, squares, structure_set
from dicoms import item, joined, scans_in, series, uid, write
from pydicom.encaps import encapsulate
from pydicom.uid import MPEG2MPML
from scipy import ndimage
from scipy.spatial.transform import Rotation

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
AROUND = [(0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1)]


def drawn(scan):
    """Each structure's voxels, and the doubts about the scan."""
    masks = [volume for mask in scan.masks for volume in mask.read(scan.grid, {})]
    doubts = [note for note in (*scan.notes, *(n for mask in masks for n in mask.notes)) if isinstance(note, Doubt)]
    return {mask.structure: mask.volume.array for mask in masks}, " | ".join(doubts)


def slices_of(masks):
    return {name: np.flatnonzero(mask.any(axis=(1, 2))).tolist() for name, mask in masks.items()}


def refer(contour_set, slices):
    for contour, d in zip(contour_set.ContourSequence, slices, strict=True):
        contour.ContourImageSequence = [item(ReferencedSOPInstanceUID=d.SOPInstanceUID)]


def trace(mask, start, heading):
    """Walk along a border through the centres of the mask's own pixels, as OpenCV and rt-utils do."""
    state, seen = (start, heading), []
    while state not in seen:
        seen.append(state)
        (y, x), heading = state
        turns = (n % 8 for n in range(heading, heading + 8))
        if (n := next((n for n in turns if mask[y + AROUND[n][0], x + AROUND[n][1]]), None)) is not None:
            state = (y + AROUND[n][0], x + AROUND[n][1]), (n + 5) % 8
    return np.array([point for point, _ in seen[seen.index(state) :]], float)


@pytest.mark.parametrize("decimals", [1, 2, 4])
@pytest.mark.parametrize("seed", range(8))
def test_a_traced_mask_comes_back_whole(seed, decimals):
    mask = np.pad(ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(40, 40)), 1.5) > 0.02, 2)
    (pieces, count), (holes, _) = ndimage.label(mask, np.ones((3, 3))), ndimage.label(~mask)
    outlines = [trace(mask, tuple(np.argwhere(pieces == n + 1)[0]), 4) for n in range(count)]
    outlines += [trace(mask, tuple(np.argwhere(holes == n)[0] - (0, 1)), 0) for n in range(2, holes.max() + 1)]
    spacing = np.array([0.703125, 0.8203])
    polygons = [Polygon((points * spacing).round(decimals) / spacing) for points in outlines]
    np.testing.assert_array_equal(fill(snap(polygons, spacing), mask.shape), mask)


def test_contours_through_pixel_centres_and_interpolated_ones(source):
    corners = np.array([[-6, -7, 0], [-3, -7, 0], [-3, -2, 0], [-6, -2, 0]])
    labels = structure_set(
        slices := series(), {"node": [corners + np.array([0, 0, 2.5 * k - 14]) for k in range(2, 9)]}
    )
    for contour in labels.ROIContourSequence[0].ContourSequence[1:-1]:
        with pytest.warns(UserWarning, match="length"):
            contour.ContourGeometricType = "INTERPOLATED_PLANAR"
    write(source, [*slices, labels])
    expected = np.zeros((12, 20, 26))
    expected[2:9, 4:9, 4:9] = 1
    np.testing.assert_array_equal(drawn(*scans_in(source))[0]["node"], expected)


@pytest.mark.parametrize("fault", ["empty", "short", "upright", "warped", "elsewhere"])
def test_one_bad_region_costs_only_itself_and_is_named(source, fault):
    labels = structure_set(slices := series(), {"good": squares(2, 3), "bad": squares(5)})
    (contour,) = labels.ROIContourSequence[1].ContourSequence
    contour.ContourData = {
        "empty": [],
        "short": contour.ContourData[:-1],
        "upright": [-5, 0, -9, 5, 0, -9, 5, 0, 9, -5, 0, 9],
        "warped": [-9, -9, 0, 9, -9, 3, 9, 9, 0, -9, 9, 3],
    }.get(fault, contour.ContourData)
    if fault == "elsewhere":
        labels.StructureSetROISequence[1].ReferencedFrameOfReferenceUID = uid()
    write(source, [*slices, labels])
    masks, doubts = drawn(*scans_in(source))
    assert (slices_of(masks), "RTSTRUCT bad was left out" in doubts) == ({"good": [2, 3]}, True)


@pytest.mark.parametrize("other", ["pass", "series", "frame of reference"])
def test_each_region_goes_to_the_scan_that_it_refers_to(source, other):
    space = {"FrameOfReferenceUID": uid()} if other == "frame of reference" else {}
    first, second = series(AcquisitionNumber=1), series(AcquisitionNumber=2, SeriesNumber=3, offset=9, **space)
    labels = structure_set(first, {"early": squares(2, 3), "late": squares(5)})
    refer(labels.ROIContourSequence[0], first[2:4])
    if space:
        labels.StructureSetROISequence[1].ReferencedFrameOfReferenceUID = space["FrameOfReferenceUID"]
    else:
        refer(labels.ROIContourSequence[1], second[5:6])
    write(source, [*(joined(first, second) if other == "pass" else first + second), labels])
    (early, doubts), (late, _) = map(drawn, scans_in(source))
    assert (slices_of(early), slices_of(late)) == ({"early": [2, 3]}, {"late": [5]})
    assert "late was left out: it belongs to series" in doubts


@pytest.mark.parametrize(("referred", "expected"), [((2, 3), [2, 3]), ((6, 7), [6, 7]), ((0, 0), [2, 3])])
def test_contours_go_on_the_slices_that_they_refer_to_if_those_pair_off(source, referred, expected):
    labels = structure_set(slices := series(), {"gtv": squares(2.4, 3.4)})
    refer(labels.ROIContourSequence[0], [slices[k] for k in referred])
    write(source, [*slices, labels])
    masks, doubts = drawn(*scans_in(source))
    assert (slices_of(masks)["gtv"], "from its coordinates" in doubts) == (expected, referred == (6, 7))


def test_an_anonymiser_may_change_the_frame_of_reference_in_one_place(source):
    labels = structure_set(slices := series(), {"gtv": squares(2)})
    labels.StructureSetROISequence[0].ReferencedFrameOfReferenceUID = uid()
    write(source, [*slices, labels])
    assert slices_of(drawn(*scans_in(source))[0]) == {"gtv": [2]}


@pytest.mark.parametrize("lacks", ["", "DerivationImageSequence", "PlanePositionSequence"])
def test_a_segs_frames_stay_on_their_slices_whatever_spacing_it_states(source, lacks):
    masks = np.zeros((12, 20, 26, 2), np.uint8)
    masks[4, 3:8, 5:9, 0] = masks[[1, 9], 9:12, 2:7, 1] = 1
    labels = seg(slices := series(), masks, ["one", "two"])
    labels.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices = 5
    for frame in labels.PerFrameFunctionalGroupsSequence if lacks else ():
        del frame[lacks]
    write(source, [*slices, labels])
    np.testing.assert_array_equal(np.stack(list(drawn(*scans_in(source))[0].values()), axis=-1), masks)


@pytest.mark.parametrize("kernels", [["B30f"], ["B30f", "B70f"]])
def test_a_seg_drawn_on_the_pet_labels_the_ct(source, kernels):
    pet = series((5,) * 5, (12, 16), (2.5, 1.5), origin=(-8.625, -11.375, -12.75), SliceThickness=5, SeriesNumber=9)
    mask = np.zeros((6, 12, 16, 1), np.uint8)
    mask[1:3, 2:5, 9:] = 1
    labels = seg(pet, mask, ["hot"])
    for d in pet:
        d.update({"Modality": "PT", "SOPClassUID": "1.2.840.10008.5.1.4.1.1.128"})
    cts = [d for n, k in enumerate(kernels) for d in series(ConvolutionKernel=k, offset=n, AcquisitionTime="1015")]
    write(source, [*cts, *pet, labels])
    for scan in scans_in(source)[: len(kernels)]:
        masks, doubts = drawn(scan)
        np.testing.assert_array_equal(masks["hot"], np.kron(mask[..., 0], np.ones((2, 2, 2)))[:, :20, :26])
        assert ("outside the image" in doubts, "another modality" in scan.notes[0]) == (True, True)


@pytest.mark.parametrize("fault", ["surface", "video", "misplaced"])
def test_one_unusable_object_costs_only_itself(source, fault):
    slices = series()
    good, bad = (seg(slices, blocks()[..., :1], [name]) for name in ("good", "bad"))
    for frame in bad.PerFrameFunctionalGroupsSequence:
        frame.PlanePositionSequence[0].ImagePositionPatient[0] += 40
    if fault == "surface":
        bad.SOPClassUID = "1.2.840.10008.5.1.4.1.1.66.5"
        del bad.PixelData, bad.PerFrameFunctionalGroupsSequence
    if fault == "video":
        bad.file_meta.TransferSyntaxUID, bad.PixelData = MPEG2MPML, encapsulate([b"film"])
    write(source, [*slices, good, bad])
    scan, *aside = scans_in(source)
    masks, doubts = drawn(scan)
    assert [name for name, mask in masks.items() if mask.any()] == ["good"]
    said = doubts + "".join(scan.problem.cause for scan in aside)
    assert {"surface": "surface", "video": "no decoder", "misplaced": "SEG bad was left empty"}[fault] in said


def test_an_oblique_seg_is_put_on_the_slices(source):
    axes, origin = Rotation.from_euler("xy", (25, 15), degrees=True).as_matrix() * 0.5, np.array([-12, -6, -13.0])

    def ball(indices, steps, start):
        return np.linalg.norm(np.moveaxis(indices, 0, -1) @ steps.T + start, axis=-1)

    affine = np.block([[axes[:, ::-1], origin[:, None]], [0, 0, 0, 1]])
    mask = (ball(np.indices((60, 60, 60)), axes[:, ::-1], origin) < 6).astype(np.uint8)
    write(source, [*(slices := series()), seg(slices, highdicom.Volume(mask, affine, "PATIENT"), ["ball"])])
    (scan,) = scans_in(source)
    radius, found = ball(np.indices(scan.grid.shape), scan.grid.steps, scan.grid.origin), drawn(scan)[0]["ball"]
    assert (found[radius < 5.5].all(), found[radius > 6.5].any()) == (True, False)
