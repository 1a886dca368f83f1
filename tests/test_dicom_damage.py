"""Files that changed, lost bytes or went missing; and faults planted in our own reader."""

from contextlib import suppress

import imagecodecs
import numpy as np
import pytest
from ctprep.engine.quality.reading import read_scan
from ctprep.storage.dicom import jpeg
from ctprep.storage.dicom import series as reading
from ctprep.storage.dicom.sorting import stacks
from ctprep.storage.errors import CaseError
from dicom_labels import squares, structure_set
from dicoms import encode, enhanced, hu_of, joined, only, put, scans_in, series, uid, write
from pydicom import uid as syntaxes
from pydicom.encaps import encapsulate, generate_frames

pytestmark = pytest.mark.usefixtures("inline")


def noise(seed, bits=12, shape=(48, 50)):
    return np.random.default_rng(seed).integers(2**bits, size=shape).astype(np.uint8 if bits == 8 else np.uint16)


@pytest.mark.parametrize("change", ["order", "pixels", "multi-frame", "deflated", "labels"])
def test_a_file_that_changed_since_it_was_indexed_is_refused(source, change):
    def files(slices, plane):
        for d in slices if change == "deflated" else ():
            encode(d, syntaxes.DeflatedExplicitVRLittleEndian)
        labels = [structure_set(slices, {"gtv": squares(plane)})]
        return [enhanced(slices)] if change == "multi-frame" else slices + labels * (change == "labels")

    write(source, files(slices := series(), 2))
    (scan,) = scans_in(source)
    for path in source.iterdir():
        path.write_bytes(path.read_bytes())
    assert scan.read({}).array.shape == (12, 20, 26)
    if change == "pixels":
        put(slices[4], hu_of(slices[4]) + 9)
    write(source, files(slices if change in ("pixels", "labels") else slices[::-1], 3))
    with pytest.raises(CaseError, match=r"\.dcm .* changed during the run") as caught:
        scan.read({})
        list(scan.masks[0].read(scan.grid, {}))
    assert caught.value.category == "changed_input"


@pytest.mark.parametrize("predictor", range(1, 8))
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_lossless_jpeg_is_whole_only_with_all_its_bytes(predictor, bits):
    image = noise(predictor, bits)
    image[-1, -2:] = 0, 2 ** (bits - 1)
    data = bytes(imagecodecs.jpeg8_encode(image, lossless=True, predictor=predictor, bitspersample=bits))
    assert [jpeg.is_whole(data[:-2] + filler + data[-2:], image) for filler in (b"", b"\xff", bytes(3))] == [True] * 3
    for at in range(200, len(data) - 600, 331):
        for hole in (b"", bytes(512)):
            broken = data[:at] + hole + data[at + 512 :]
            with suppress(imagecodecs.Jpeg8Error):
                assert not jpeg.is_whole(broken, imagecodecs.jpeg8_decode(broken))


def test_lossless_jpeg_with_restart_markers():
    """An image of three like bands is one band's stream three times, between markers."""
    band = noise(0, shape=(8, 50))
    data = bytes(imagecodecs.jpeg8_encode(band, lossless=True, bitspersample=12))
    frame, scan = data.index(b"\xff\xc3"), data.index(b"\xff\xda")
    head = data[: frame + 5] + (24).to_bytes(2) + data[frame + 7 : scan] + b"\xff\xdd\0\4" + (400).to_bytes(2)
    head, stream = head + data[scan : scan + 10], data[scan + 10 : -2]
    for middle in (stream, stream[:50] + stream[90:]):
        whole = head + stream + b"\xff\xd0" + middle + b"\xff\xd1" + stream + b"\xff\xd9"
        decoded = imagecodecs.jpeg8_decode(whole)
        assert jpeg.is_whole(whole, decoded) == np.array_equal(decoded, np.tile(band, (3, 1))) == (middle == stream)


@pytest.mark.parametrize("hole", [b"", bytes(512)], ids=["cut", "zeroed"])
@pytest.mark.parametrize("syntax", [syntaxes.JPEGLosslessSV1, syntaxes.JPEGLSLossless, syntaxes.JPEG2000Lossless])
def test_a_compressed_slice_with_a_hole_is_named(source, syntax, hole):
    slices = series((2.5,) * 2, size=(48, 50), RescaleIntercept=0)
    for n, d in enumerate(slices):
        put(d, noise(n, 10))
        encode(d, syntax)
    data = next(generate_frames(slices[1].PixelData, number_of_frames=1))
    slices[1].PixelData = encapsulate([data[:900] + hole + data[1412:]])
    write(source, slices)
    with pytest.raises(CaseError, match=r"001\.dcm"):
        scans_in(source)[0].read({})


@pytest.mark.parametrize("multi_frame", [False, True])
@pytest.mark.parametrize(
    ("kept", "thickness"),
    [
        (range(0, 40, 2), 2.5),
        (range(39, 0, -3), 2.5),
        (range(0, 40, 2), 3.75),
        ([*range(14), *range(14, 28, 2), *range(28, 40)], None),
        ([*range(28), *range(28, 40, 2)], 5),
        ([0, 2, 4], 2.5),
    ],
)
def test_slices_lost_at_regular_steps(source, kept, thickness, multi_frame):
    slices = series((2.5,) * 39, size=(4, 4), SliceThickness=thickness)
    slices = [slices[k] for k in kept]
    write(source, [enhanced(slices)] if multi_frame else slices)
    assert "slices are missing" in scans_in(source)[0].problem.cause


@pytest.mark.parametrize(("step", "numbers"), [(10, 1), (2.5, 2), (2.5, 10), (3, 100), (1.25, 2)])
def test_gaps_between_slices_and_gaps_between_numbers_are_no_loss(source, step, numbers):
    slices = series((step,) * 9, size=(4, 4))
    for d in slices:
        d.InstanceNumber *= numbers
    write(source, slices)
    assert scans_in(source)[0].header()[1] == ()


def test_numbers_that_another_pass_has_are_not_lost(source):
    passes = [series((5,) * 9, size=(4, 4), KVP=kvp) for kvp in (80, 140)]
    for n, d in enumerate(d for pair in zip(*passes, strict=True) for d in pair):
        d.InstanceNumber = n
    write(source, joined(*passes))
    assert [scan.grid.shape[0] for scan in scans_in(source)] == [10, 10]


@pytest.mark.parametrize(
    ("kept", "total", "uids"),
    [("123", 3, "aaa"), ("123", 3, "abc"), ("12", 3, "aaa"), ("12", 3, "abc"), ("23", None, "aaa"), ("1", 3, "aaa")],
)
def test_a_concatenation_needs_all_its_parts(source, kept, total, uids):
    slices, parts = series(size=(4, 4)), []
    for n in map(int, kept):
        parts.append(d := enhanced(slices[4 * n - 4 : 4 * n]))
        d.update({"InConcatenationNumber": n, "InConcatenationTotalNumber": total, "InstanceNumber": 1})
        d.update({"ConcatenationUID": uid(uids[n - 1]), "ConcatenationFrameOffsetNumber": 4 * n - 4})
    write(source, parts)
    (scan,) = scans_in(source)
    if kept == "123":
        np.testing.assert_array_equal(scan.read({}).array, [hu_of(d) for d in slices])
    else:
        assert f"in 3 files, and the input has {len(kept)}" in scan.problem.cause


def _wrap(monkeypatch, owner, name, change):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: change(original, *arguments))


PLANTED = {
    "mirror": (reading, "to_hu", lambda to_hu, *rest: to_hu(*rest)[:, ::-1]),
    "slope": (reading, "to_hu", lambda to_hu, stored, slope, *rest: to_hu(stored, slope * 1.01, *rest)),
    "slice order": (reading.Series, "decode", lambda decode, own, frames, *rest: decode(own, frames[::-1], *rest)),
    "normal": (stacks, "grid_of", lambda grid_of, *rest: (grid_of(*rest)[0].reorient(np.diag([1, 1, -1])[::-1]), [])),
}


@pytest.mark.parametrize("storage", ["classic", "multi-frame", "jpeg"])
@pytest.mark.parametrize("fault", PLANTED)
def test_the_verifier_catches_a_faulty_reader(source, monkeypatch, fault, storage):
    slices = series()
    for d in slices if storage == "jpeg" else ():
        encode(d, syntaxes.JPEGLosslessSV1)
    write(source, [enhanced(slices)] if storage == "multi-frame" else slices)
    _wrap(monkeypatch, *PLANTED[fault])
    with pytest.raises(CaseError, match="pydicom"):
        read_scan(scans_in(source)[0], {})


def test_sloppy_headers_pass_the_second_reader_too(source, out):
    slices = series(RescaleSlope=0.5)
    expected = [hu_of(d) for d in slices]
    for d in slices:
        del d.PhotometricInterpretation, d.BitsStored, d.HighBit, d.SamplesPerPixel
    for path in write(source, slices):
        path.write_bytes(path.read_bytes().replace(b"1.25\\0.75", b"1,25\\0,75"))
    assert b"1,25" in path.read_bytes()
    np.testing.assert_array_equal(only(source, out)[1].image[:], expected)
