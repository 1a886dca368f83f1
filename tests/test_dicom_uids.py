"""A series whose UIDs an anonymiser split is one volume, and series that only look alike stay apart."""

import numpy as np
import pytest
from ctprep.storage.discovery.find import discover
from dicom_labels import squares, structure_set
from dicoms import hu_of, joined, scans_in, series, uid, write

STUDY, SERIES, SPACE = "StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"
SMALL = {"size": (4, 4)}


def renamed(slices, keywords, piece):
    for n, d in enumerate(slices):
        d.update({keyword: uid(keyword, d.PatientID, d.SeriesNumber, piece(n)) for keyword in keywords})
    return slices


@pytest.mark.parametrize("is_numbered", [True, False])
@pytest.mark.parametrize("piece", [lambda n: n > 6, lambda n: n > 10, int], ids=["split", "last", "unique"])
@pytest.mark.parametrize("keywords", [[STUDY], [SERIES], [SPACE], [STUDY, SERIES], [STUDY, SERIES, SPACE]], ids=str)
def test_one_series_under_several_uids(source, keywords, piece, is_numbered):
    slices = renamed(series(**SMALL, **({} if is_numbered else {"InstanceNumber": None})), keywords, piece)
    write(source, slices)
    (scan,) = scans_in(source)
    np.testing.assert_array_equal(scan.read({}).array, [hu_of(d) for d in slices])


def test_unique_uids_of_two_patients_and_two_passes_in_one_folder(source):
    slices = []
    for patient in "ab":
        own = joined(*(series(**SMALL, PatientID=patient, AcquisitionNumber=n, offset=n) for n in (1, 2)))
        slices += renamed(own, [STUDY, SERIES, SPACE], int)
    write(source, slices)
    assert [[scan.grid.shape[0] for scan in case.scans] for case in discover(source).cases] == [[12, 12]] * 2


def test_a_split_study_keeps_its_other_series_and_its_labels(source):
    slices = renamed(series(), [STUDY, SERIES], lambda n: n > 6)
    other = series(SeriesNumber=3, StudyInstanceUID=slices[-1].StudyInstanceUID)
    write(source, [*slices, *other, structure_set(slices[-1:], {"gtv": squares(2)})])
    assert [(scan.grid.shape[0], len(scan.masks)) for scan in scans_in(source)] == [(12, 1), (12, 0)]


@pytest.mark.parametrize(
    ("change", "first_number"),
    [
        ({}, 1),
        ({"origin": (-9, -12, -12.75)}, 1),
        ({"origin": (-9, -12, 300)}, 13),
        ({"origin": (-9, -12, 16), "SeriesDescription": "pelvis"}, 13),
        ({"origin": (-9, -12, 16), "SeriesNumber": 3}, 13),
        ({"origin": (-9, -12, 16), "PatientID": "other"}, 13),
    ],
)
def test_series_that_only_look_alike_stay_apart(source, change, first_number):
    second = series(**SMALL, **change)
    for n, d in enumerate(second, first_number):
        d.InstanceNumber = n
    write(source, series(**SMALL) + second)
    assert [scan.grid.shape[0] for case in discover(source).cases for scan in case.scans] == [12, 12]


def test_two_visits_under_one_series_uid_stay_two_cases(source):
    write(source, joined(series(**SMALL), series(**SMALL, study="later", offset=5)))
    assert len(discover(source).cases) == 2
