"""NRRD and MetaImage."""

import bz2
import gzip
import zlib

import numpy as np
import pytest
import SimpleITK as sitk
from ctprep.engine.volumes.verify_reader import verify_reader
from ctprep.storage.errors import CaseError
from ctprep.storage.formats import itk
from helpers import PLAIN, add_case, prepare, save, scan, stored

pytestmark = pytest.mark.usefixtures("inline")
ENDINGS = [".nrrd", ".nhdr", ".mha", ".mhd"]


def convert(source, folder, ending, compressed):
    for path in source.glob("*/*.nii.gz"):
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        sitk.WriteImage(sitk.ReadImage(path), folder / path.parent.name / f"c{ending}", compressed)


@pytest.mark.parametrize("ending", ENDINGS)
def test_equal_to_the_same_nifti(source, tmp_path, ending):
    add_case(source, "c")
    convert(source, tmp_path / "itk", ending, True)
    for name in ("in", "itk"):
        assert prepare(tmp_path / name, tmp_path / f"{name}-out", **PLAIN).exit_code == 0
    for ours, theirs in zip(stored(tmp_path / "itk-out", "c"), stored(tmp_path / "in-out", "c"), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.01)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("ending", ENDINGS)
def test_truncated_data_is_noticed_on_a_rerun(source, out, tmp_path, ending, compressed):
    add_case(source, "c")
    convert(source, tmp_path / "itk", ending, compressed)
    assert prepare(tmp_path / "itk", out, **PLAIN).exit_code == 0
    data = max((tmp_path / "itk" / "imagesTr").iterdir(), key=lambda path: path.stat().st_size)
    data.write_bytes(data.read_bytes()[:-3000])
    assert "truncated" in prepare(tmp_path / "itk", out, **PLAIN).quarantined[0].reason


def test_a_header_without_geometry_is_quarantined(source, out):
    header = b"NRRD0004\ntype: short\ndimension: 3\nsizes: 4 4 4\nendian: little\nencoding: raw\n\n"
    (source / "c.nrrd").write_bytes(header + np.arange(-1000, -936, dtype="<i2").tobytes())
    assert "lacks the spacing" in prepare(source, out, **PLAIN).quarantined[0].reason


HU = np.ascontiguousarray(scan()[0].T)
RAW, SWAPPED = HU.tobytes(), HU.byteswap().tobytes()
TEXT = " ".join(map(str, HU.ravel())).encode()
SLICES = {f"s{k + 1:02}.raw": plane.tobytes() for k, plane in enumerate(HU)}
LISTED = "\n".join(SLICES).encode() + b"\n"


def nrrd(data=b"", scale=1, **fields):
    own = {"type": "short", "dimension": 3, "space": "LPS", "sizes": "36 30 16", "endian": "little", "encoding": "raw"}
    own |= {"space_directions": f"({scale},0,0) (0,{2 * scale},0) (0,0,{3 * scale})", "space_origin": "(0,0,0)"}
    lines = "".join(f"{name.replace('_', ' ')}: {value}\n" for name, value in (own | fields).items() if value)
    return f"NRRD0005\n{lines}".encode() + (b"" if "data_file" in fields else b"\n") + data


def meta(data=b"", file="LOCAL", **fields):
    own = {"NDims": 3, "TransformMatrix": "1 0 0 0 1 0 0 0 1", "ElementSpacing": "1 2 3", "DimSize": "36 30 16"}
    own |= {"ElementType": "MET_SHORT", **fields, "ElementDataFile": file}
    return "".join(f"{name} = {value}\n" for name, value in own.items() if value).encode() + data


def read(folder, files, orientation=None):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    volume = itk.read_volume(folder / next(iter(files)), "c", "image", {}, orientation)
    verify_reader(volume, "c")
    return volume


READABLE = {
    "centimetres": {"c.nrrd": nrrd(RAW, 0.1, space_units='"cm" "cm" "cm"')},
    "micrometres": {"c.nrrd": nrrd(RAW, 1000, space_units='"µm" "microns" "um"')},
    "metres": {"c.nrrd": nrrd(RAW, 0.001, space_units='"m" "m" "m"')},
    "RAS": {"c.nrrd": nrrd(RAW, space="right-anterior-superior", space_directions="(-1,0,0) (0,-2,0) (0,0,3)")},
    "big-endian": {"c.nrrd": nrrd(SWAPPED, endian="big")},
    "bzip2": {"c.nrrd": nrrd(bz2.compress(RAW), encoding="bzip2")},
    "text": {"c.nrrd": nrrd(TEXT, encoding="ascii")},
    "hex": {"c.nrrd": nrrd(RAW.hex().encode(), encoding="hex")},
    "Windows lines": {"c.nrrd": nrrd().replace(b"\n", b"\r\n") + RAW},
    "skips": {"c.nhdr": nrrd(line_skip=1, byte_skip=3, data_file="d"), "d": b"line\nabc" + RAW},
    "skip in gzip": {"c.nhdr": nrrd(encoding="gz", byte_skip=3, data_file="d"), "d": gzip.compress(b"abc" + RAW)},
    "last bytes": {"c.nhdr": nrrd(byte_skip=-1, data_file="a b.raw"), "a b.raw": b"abc" + RAW},
    "pattern": {"c.nhdr": nrrd(data_file="s%02d.raw 1 16 1"), **SLICES},
    "list": {"c.nhdr": nrrd(LISTED, data_file="LIST"), **SLICES},
    "slabs": {"c.nhdr": nrrd(b"a\nb\n", data_file="LIST 3"), "a": HU[:8].tobytes(), "b": HU[8:].tobytes()},
    "meta list": {"c.mhd": meta(LISTED, "LIST"), **SLICES},
    "meta pattern": {"c.mhd": meta(file="s%02d.raw 1 16 1"), **SLICES},
    "meta header size": {"c.mhd": meta(file="d", HeaderSize=5), "d": b"abcde" + RAW},
    "meta last bytes": {"c.mhd": meta(file="d", HeaderSize=-1), "d": b"abcde" + RAW},
    "meta big-endian": {"c.mha": meta(SWAPPED, ElementByteOrderMSB="True")},
    "meta text": {"c.mha": meta(TEXT, BinaryData="False")},
    "meta longs": {"c.mha": meta(HU.astype("<i4").tobytes(), ElementType="MET_LONG")},
    "meta letters": {"c.mha": meta(RAW, TransformMatrix="", AnatomicalOrientation="RAI")},
}


@pytest.mark.parametrize("name", READABLE)
def test_every_way_to_store_a_volume_gives_the_same_one(tmp_path, name):
    volume = read(tmp_path, READABLE[name])
    np.testing.assert_array_equal(volume.array, HU)
    np.testing.assert_allclose(volume.grid.steps, np.diag([3, 2, 1])[::-1])
    assert [file.name for file in itk.files_of(tmp_path / next(iter(READABLE[name])))] == list(READABLE[name])


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_oblique_volume_lies_where_simpleitk_put_it(tmp_path, ending):
    image = sitk.GetImageFromArray(HU)
    image.SetDirection(sitk.Euler3DTransform((0, 0, 0), 0.3, 1.2, -2).GetMatrix())
    image.SetSpacing((0.7, 1.1, 3))
    image.SetOrigin((5, -60, 700))
    sitk.WriteImage(image, path := tmp_path / f"c{ending}")
    world = itk.read_header(path, "c")[0].world([3, 20, 9])[0]
    np.testing.assert_allclose(world, image.TransformIndexToPhysicalPoint((9, 20, 3)))


@pytest.mark.parametrize("name", ["c.mha", "c.nrrd"])
def test_no_damage_to_compressed_data_gives_wrong_voxels(tmp_path, name):
    header = meta(CompressedData="True") if name == "c.mha" else nrrd(encoding="gzip")
    packed = zlib.compress(RAW) if name == "c.mha" else gzip.compress(RAW)
    np.testing.assert_array_equal(read(tmp_path, {name: header + packed}).array, HU)
    for at in (*np.linspace(20, len(packed) - 20, 12).astype(int), len(packed) - 2):
        flipped = packed[:at] + bytes([packed[at] ^ 16]) + packed[at + 1 :]
        for data in (flipped, packed[:at], packed[:at].ljust(len(packed), b"\1")):
            with pytest.raises(CaseError, match=r"damaged|truncated"):
                read(tmp_path, {name: header + data})


BAD_HEADERS = {
    "negative rank.mha": meta(RAW, NDims=-3),
    "huge.mha": meta(RAW, DimSize="1e30 2 2"),
    "offset.mha": meta(RAW, HeaderSize=10**15),
    "endless pattern.mhd": meta(file="s%d 1 999999999999 1"),
    "missing file.mhd": meta(file="absent.raw"),
    "type.mha": meta(RAW, ElementType="MET_STRING"),
    "binary.nrrd": nrrd(RAW).replace(b"(0,0,0)\n\n", b"(0,0,\0\0\0\0"),
    "offset.nrrd": nrrd(RAW, byte_skip=10**15),
    "lines.nrrd": nrrd(RAW, line_skip=10**15),
    "unit.nrrd": nrrd(RAW, space_units='"s" "kg" "mm"'),
    "too few rows.mha": meta(RAW, DimSize="36 29 16"),
    "long field.nrrd": nrrd(RAW, kinds="x" * 5000),
    "empty.nrrd": b"",
}


def test_no_bad_header_stops_a_cohort(source, out):
    save(source / "good.nii", HU.T)
    for n, (name, data) in enumerate(BAD_HEADERS.items()):
        (source / f"{n} {name}").write_bytes(data)
    cohort = prepare(source, out, **PLAIN)
    assert (len(cohort), len(cohort.quarantined)) == (1, len(BAD_HEADERS))
    assert all(outcome.reason.startswith(outcome.case) for outcome in cohort.quarantined)


def test_a_file_without_orientation_needs_the_users(source, tmp_path):
    (source / "a.mha").write_bytes(meta(RAW, TransformMatrix="", AnatomicalOrientation="???"))
    (source / "b.nrrd").write_bytes(nrrd(RAW, space="3D-right-handed"))
    (source / "c.nrrd").write_bytes(nrrd(RAW, space="", space_directions="", space_origin="", spacings="1 2 3"))
    save(source / "d.nii", HU.T, np.diag([1, 2, 3, 1]), sform_code=0, qform_code=0)
    (source / "stated.mha").write_bytes(meta(RAW))
    options = PLAIN | {"spacing": "native"}
    refused = prepare(source, tmp_path / "given", **options).quarantined
    assert [outcome.case for outcome in refused if "--orientation" in outcome.remedy] == list("abcd")
    assert prepare(source, tmp_path / "given", **options, orientation="ria").exit_code == 0
    for case in "abcd":
        image, _, affine = stored(tmp_path / "given", case)
        np.testing.assert_array_equal(image, HU.transpose(1, 0, 2)[::-1, ::-1, ::-1])
        np.testing.assert_allclose(affine[:3, :3], np.diag([2, 3, 1])[::-1])
    np.testing.assert_array_equal(stored(tmp_path / "given", "stated")[0], HU)
