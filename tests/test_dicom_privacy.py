"""No name, ID or date of a patient gets into the results, and ordinary names are left as they are."""

import pytest
from ctprep.storage.dicom.privacy import identifies
from ctprep.storage.dicom.scrubbing import Identity, Scrubber
from dicom_labels import blocks, seg, squares, structure_set
from dicoms import NATIVE, item, only, scans_in, series, write
from helpers import prepare, table

pytestmark = [pytest.mark.usefixtures("inline"), pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.mark.parametrize(
    ("name", "identifier", "text", "expected"),
    [
        ("KOWALSKI JANUSZ", "AB1234", "GTV_Kowalski ab1234 janusz AB-1234", "GTV_x x x x"),
        ("Kowalski^Jan", "10", "KowalskiGTV Rib_10 Jan2 JanPTV GTVJan Trajan", "xGTV Rib_10 x2 xPTV GTVx Trajan"),
        ("Meier-Orth^Li", "7", "Orth Li Liver", "x x Liver"),
        ("Liver 12", "LUNG1-001", "Liver Lung-Left LUNG1-001", "Liver Lung-Left x"),
        ("Müller^Jürgen", "0012345", "Mueller Muller Mu\u0308ller GTVMUELLER 12345", "x x x GTVx x"),
        ("MUELLER^JOERG", "MRN778899", "Müller,Jörg;PTV 778899", "x;PTV x"),
        ("Åsgård^Søren", "A", "Aasgaard_1 Soeren_2 Soren", "x_1 x_2 x"),
        ("O'Brien^Łukasz", "A", "OBrien 1 Brien 2 Lukasz", "x 1 x 2 x"),
        ("Чайковский^Юрий", "A", "Tschaikowski 1 Yuri 2 Iurii Печень", "x 1 x 2 x Печень"),
        ("Ivanov^Mikhail", "A", "GTV Иванов 1 Михаил", "GTV x 1 x"),
        ("张伟明", "A", "GTV张伟明 1 Zhang Weiming 2 肝脏", "GTVx 1 x 2 肝脏"),
        ("FEI^WEIMING", "A", "左肺 1 伟明", "左肺 1 x"),
        ("Wessel^Roy", "510", "Vessel ROI PTV 5-10-15", "Vessel ROI PTV 5-10-15"),
        ("A", "B", "March 12, 2021 a 12/03/2021 12Mar2021 12.03.21 2021/3/12 030524", "x a x x x x x"),
    ],
)
def test_what_is_taken_out_of_a_name(name, identifier, text, expected):
    assert Scrubber([Identity((name,), (identifier,))]).scrub(text) == expected


@pytest.mark.parametrize(
    "date",
    [
        *("7.5.24", "7_5_24", "5-7-24", "24 05 07", "2024_5_7", "0705_2024", "20240507101500", "7may24", "May 7th"),
        *("7. Mai", "7 de mayo de 2024", "7 мая 2024", "2024年5月7日", "7.V.24", "05/2024", "12 März 57", "12-3-57"),
    ],
)
def test_the_patients_own_dates_go_in_any_spelling(date):
    assert Scrubber([Identity(dates=("20240507", "19570312"))]).scrub(f"GTV_{date}_a") == "GTV_x_a"


def test_doses_margins_and_levels_stay():
    names = "PTV_7000,PTV_700035,PTV 5-10-15,PTV_10 margin 05,CTV_3mar10,Iso_2000_10_5,PTV 10-20-30,LN 4.2.10"
    names += ",PTV 70-63-56,L3-4,marker 12,T10-11-12,Segment V 17,PTV_out_2000,Rückenmark"
    scrubber = Scrubber([Identity(("Müller^Jürgen",), ("0012345",), ("20240517", "19570312"))])
    assert [scrubber.scrub(name) for name in names.split(",")] == names.split(",")


@pytest.mark.parametrize(
    ("charset", "patient", "organ"),
    [
        ("ISO_IR 192", "Müller", "Rückenmark"),
        ("ISO_IR 100", "Müller", "Rückenmark"),
        ("GB18030", "张伟明", "肝脏"),
        ("ISO_IR 144", "Иванов", "Печень"),
        (["ISO 2022 IR 6", "ISO 2022 IR 87"], "山田", "肝臓"),
    ],
)
def test_text_in_a_sequence_has_the_files_character_set(source, charset, patient, organ):
    slices = series(SpecificCharacterSet=charset, PatientName=patient)
    contours = structure_set(slices, {organ: squares(2), f"GTV {patient}": squares(4)})
    segments = seg(slices, blocks()[..., :1], [f"{organ} 2"])
    for d in (contours, segments):
        d.SpecificCharacterSet = charset
    write(source, [*slices, contours, segments])
    (scan,) = scans_in(source)
    assert [mask.structures for mask in scan.masks] == [(organ, "GTV x"), (f"{organ} 2",)]


def test_what_only_the_scan_knows_is_scrubbed_from_its_labels_and_from_the_cache(source, out):
    slices = series(OtherPatientIDs=["K4711X", "Z99Q"], OtherPatientIDsSequence=[item(PatientID="HOSP31")])
    write(source, [*slices, structure_set(slices, {"Boost K4711X Z99Q hosp31 14_3_19": squares(2)})])
    assert list(only(source, out)[1].classes.values()) == ["Boost x x x x"]
    assert [file.name for file in out.rglob("*") if file.is_file() and b"K4711X" in file.read_bytes()] == []


def test_whether_a_text_identifies_any_of_several_patients(source):
    files = [write(source / name, series((), PatientName=name))[0] for name in ("Müller^Jo", "Doe^Jane")]
    texts = ["MUELLER/ct", "Doe_Jane_2", "mrn7741", "ct_2019-03-14", "liver_001", "scan_123456", "doesnt"]
    assert list(map(identifies(files), texts)) == [True] * 4 + [False] * 3


def test_sources_csv_has_the_patient_ids_for_its_owner_alone(source, out):
    write(source / "a", series(PatientID="00Ab7"))
    write(source / "b", series(study="b", Modality="MR"))
    prepare(source, out, **NATIVE)
    (out / "sources.csv").chmod(0o644)
    prepare(source, out, spacing=3, overwrite=True)
    assert {row["patient_id"] for row in table(out / "sources.csv") if row["case"]} == {"00Ab7", "MRN7741"}
    assert [path.stat().st_mode & 0o777 for path in out.rglob("sources*.csv")] == [0o600] * 2
