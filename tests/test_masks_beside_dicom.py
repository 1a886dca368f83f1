"""Mask files and folders of mask slices find their series, and no file's name gives a patient away."""

import numpy as np
import pytest
from ctprep.jobs import inspect
from ctprep.storage.discovery.find import discover
from dicoms import NATIVE, series, uid, write
from helpers import prepare, save, scan, table
from livers import liver

pytestmark = [pytest.mark.usefixtures("inline"), pytest.mark.filterwarnings("ignore::UserWarning")]

RAS = np.array([[-0.75, 0, 0, 9], [0, -1.25, 0, 12], [0, 0, 2.5, -14], [0, 0, 0, 1]])


def masks(shift=0):
    found = {name: np.zeros((12, 20, 26), np.uint8) for name in ("liver", "livertumor01", "portalvein")}
    found["liver"][1:9, 3:15, 2 + shift : 20] = 255
    found["livertumor01"][4:7, 5:9, 15:19] = found["portalvein"][2:8, 6, 4 + shift] = 1
    return found


def write_slices(folder, array, study):
    slices = series(study=study, SeriesInstanceUID=uid())
    for tags, plane in zip(slices, array, strict=True):
        tags.update({"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7, "PixelRepresentation": 0})
        tags.update({"RescaleSlope": 1, "RescaleIntercept": 0, "PixelData": plane.tobytes()})
    return write(folder, slices[::-1])


def ircad(source, cases=(1, 10)):
    for n in cases:
        home = source / f"3Dircadb1.{n}"
        write(home / "PATIENT_DICOM", series(study=n, PatientID=f"MRN{n}", offset=n))
        write_slices(home / "LABELLED_DICOM", sum(mask.clip(0, 1) for mask in masks(n).values()), n)
        for name, mask in masks(n).items():
            write_slices(home / "MASKS_DICOM" / name, mask, n)


def test_3d_ircadb(source, out, tmp_path):
    ircad(source)
    inspect(source, manifest=tmp_path / "list.csv", progress=False)
    for given in (source, tmp_path / "list.csv"):
        cohort = prepare(given, out / given.name, **NATIVE)
        assert [o.reason for o in cohort.outcomes] == ["", ""]
        for case, n in zip(sorted(cohort, key=lambda case: case.image[6, 10, 13]), (1, 10), strict=True):
            for name, mask in masks(n).items():
                np.testing.assert_array_equal(case.mask(name), mask > 0)
    for case in liver(source, out / "liver", review=False):
        assert [row["voxels"] for row in case.records["execution"]["lesions"]] == [48]


def test_a_mask_folder_that_lacks_a_slice(source, out):
    ircad(source, [1])
    next((source / "3Dircadb1.1/MASKS_DICOM/liver").iterdir()).unlink()
    assert "its 11 slices are not those of its series" in prepare(source, out, **NATIVE).quarantined[0].reason


def labels_of(dataset, source):
    scans = [scan for case in dataset.cases if not case.problem for scan in case.scans]
    return {scan.files[0].parent.name: [(m.path.stem, m.structure) for m in scan.masks] for scan in scans}


def test_names_tell_series_of_one_grid_apart(source):
    for name in ("p1", "p2", "p3"):
        write(source / "dicom" / name, series(study=name))
    for name in ("p1", "p2_liver", "p2_spleen"):
        save(source / "masks" / f"{name}.nii", masks()["liver"].T, RAS)
    expected = {"p1": [("p1", None)], "p2": [("p2_liver", "liver"), ("p2_spleen", "spleen")], "p3": []}
    assert labels_of(discover(source), source) == expected
    save(source / "masks/p4.nii", masks()["liver"].T, RAS)
    del expected["p3"]  # which has its grid, and no labels
    assert labels_of(discover(source), source) == expected


def test_patterns_name_studies_and_choose_series(source, out):
    for name in ("A", "B"):
        write(source / name / "late", series(study=name, offset=50 + ord(name)))
        write(source / name / "early", series(study=name, steps=(2.5,) * 15, SeriesNumber=3))
        save(source / "drawn" / f"liver of {name}.nii", masks()["liver"].T, RAS)
    cohort = prepare(source, out, images="{case}/late", masks="drawn/{structure} of {case}", **NATIVE)
    assert [(o.case, o.reason) for o in cohort.outcomes] == [("A", ""), ("B", "")]
    np.testing.assert_array_equal(cohort["B"].mask("liver"), masks()["liver"] > 0)


def test_a_bolus_test_is_no_test_split(source):
    write(source / "p/1 Test bolus", series(steps=(0,) * 4, SeriesNumber=1))
    write(source / "p/2 Abdomen", series())
    assert [case.split for case in discover(source).cases] == ["train"]


def test_a_patients_name_in_a_volume_files_path_is_not_kept(source, out):
    write(source / "Quixote_Alonso/dicom", series())
    for seed, name in enumerate(("Quixote_Alonso/Quixote_20190314_2", "MRN7741/ct", "other/liver_3")):
        save(source / f"{name}.nii.gz", scan(seed)[0])
    save(source / "MRN7741/Alonso_liver.nii.gz", np.uint8(scan()[1] == 1))
    save(source / "MRN7741/old/Quixote3.nii.gz", scan()[1][2:])
    cohort = prepare(source, out, **NATIVE)
    assert [case.name[:7] for case in cohort if case.name[:5] != "study"] == ["liver_3", "unnamed", "unnamed"]
    assert "Quixote_20190314_2" in str(table(out / "sources.csv"))
    for file in (file for file in out.rglob("*") if file.name != "sources.csv"):
        text = bytes(file.relative_to(out)) + (file.read_bytes() if file.is_file() else b"")
        assert not any(word in text for word in (b"Quixote", b"Alonso", b"MRN7741")), file
