"""A header that is read by comparing it with earlier ones gives what it gives when it is parsed alone."""

import random
from io import BytesIO

import pytest
from ctprep.storage.dicom.headers import repeats
from ctprep.storage.dicom.headers.entries import EntryReader
from ctprep.storage.dicom.headers.tags import quietly
from dicoms import series, uid
from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

CHANGES = [
    {"PixelSpacing": [0.5, 0.5]},
    {"ImagePositionPatient": [1, 2]},
    {"RescaleIntercept": -1000},
    {"SeriesDescription": "arterial"},
    {"SpecificCharacterSet": "ISO_IR 192", "PatientID": "Åsa"},
    {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
    {"Modality": "MR"},
    {"ModalityLUTSequence": [Dataset()]},
    {"SeriesInstanceUID": "1.2.3"},
]


def files(syntax, changes=()):
    slices = series((2.5,) * 39)
    for n, d in enumerate(slices):
        d.update(changes[n // 2 % len(changes)] if changes and n > 3 and n % 3 else {})
        d.ReferencedImageSequence = [item := Dataset()]
        item.ReferencedSOPInstanceUID = uid()
        d["ReferencedImageSequence"].is_undefined_length, d.file_meta.TransferSyntaxUID = True, syntax
        d.save_as(file := BytesIO(), enforce_file_format=True)
        yield file.getvalue()


def entries(reader, path, data):
    path.write_bytes(data)
    with path.open("rb") as file, quietly():
        try:
            return repr(reader.read(file, "folder"))
        except Exception as error:
            return type(error)


@pytest.mark.parametrize("syntax", [ExplicitVRLittleEndian, ImplicitVRLittleEndian])
def test_few_slices_of_a_series_are_parsed_whole(syntax, tmp_path, monkeypatch):
    parsed, real, reader = [], repeats.read_tags, EntryReader("CT")
    monkeypatch.setattr(repeats, "read_tags", lambda *args: parsed.append(1) or real(*args))
    assert len({entries(reader, tmp_path / "file", data) for data in files(syntax)}) == 40
    assert len(parsed) <= 4


@pytest.mark.parametrize("syntax", [ExplicitVRLittleEndian, ImplicitVRLittleEndian])
def test_changed_and_damaged_headers_read_as_they_do_alone(syntax, tmp_path):
    rng, reader, path = random.Random(0), EntryReader("CT"), tmp_path / "file"
    for data in files(syntax, CHANGES):
        at = rng.randrange(128, data.index(b"\xe0\x7f\x10\x00") + 12)
        for version in (data, data[:at], data[:at] + bytes([rng.randrange(256)]) + data[at + 1 :], data):
            assert entries(reader, path, version) == entries(EntryReader("CT"), path, version)
