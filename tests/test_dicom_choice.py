"""Which series of a study is taken, what the user is told, and what is never told."""

import copy
import json
import shutil

import numpy as np
import pytest
from ctprep import jobs
from ctprep.engine.policy.series import inspect_series
from ctprep.storage.dicom import index
from ctprep.storage.dicom.headers import words
from ctprep.storage.discovery.find import discover
from dicoms import NATIVE, item, only, put, series, uid, write
from helpers import ctprep, prepare, table

pytestmark = pytest.mark.usefixtures("inline")
LONG = (2.5,) * 15
VIRTUAL = ["ORIGINAL", "PRIMARY", "AXIAL", "MAT_REMOVED"]


def study(source, *all_series):
    for number, slices in enumerate(all_series, 1):
        for d in slices:
            d.SeriesNumber = number
        write(source / f"s{number}", slices)


@pytest.mark.parametrize(
    ("loser", "winner", "options", "why"),
    [
        ({}, {"steps": LONG}, {}, "fewer slices"),
        ({}, {"SliceThickness": 1}, {}, "thicker slices"),
        ({}, {"spacing": (0.5, 0.5)}, {}, "larger pixels"),
        ({"steps": LONG, "orientation": (1, 0, 0, 0, 0, -1)}, {}, {}, "not axial"),
        ({"steps": LONG, "ImageType": ["DERIVED", "PRIMARY"]}, {}, {}, "derived"),
        ({"steps": (2.5,) * 3}, {"ImageType": ["DERIVED", "PRIMARY"]}, {}, "under 10 slices"),
        ({"steps": LONG, "SeriesDescription": "Arterial"}, {"SeriesDescription": "PV"}, {"task": "abdomen"}, "phase"),
        ({"steps": LONG, "SeriesDescription": "Thorax"}, {"BodyPartExamined": "LIVER"}, {"task": "abdomen"}, "body"),
        ({"steps": LONG, "ConvolutionKernel": "B30f"}, {"ConvolutionKernel": "LUNG"}, {"task": "lung"}, "filter"),
        ({"steps": LONG, "ConvolutionKernel": "B70f"}, {}, {"task": "mediastinum"}, "filter"),
        ({"steps": LONG}, {"SeriesDescription": "Abd W/O"}, {"phase": "Non-Contrast"}, "phase is unknown"),
        ({"steps": LONG}, {"ContrastBolusStartTime": "235950", "AcquisitionTime": "000015"}, {"phase": "art"}, "phase"),
        ({"steps": LONG, "SeriesDescription": "PV VNC"}, {"SeriesDescription": "PV"}, {"task": "abdomen"}, "phase"),
        ({"steps": LONG, "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL", "VMI"]}, {}, {}, "spectral"),
        ({"steps": LONG, "SeriesDescription": "MonoE 40keV"}, {"SeriesDescription": "ME 70 keV"}, {}, "energy"),
        (
            {"steps": LONG, "MultienergyCTCharacteristicsSequence": [item(MonoenergeticEnergyEquivalent=70)]},
            {},
            {},
            "spectral",
        ),
        ({"steps": LONG}, {"ImageType": VIRTUAL, "RescaleType": "HU"}, {"phase": "native"}, "phase is unknown"),
        ({"steps": LONG, "ImageType": VIRTUAL}, {"SeriesDescription": "Plain"}, {"phase": "native"}, "spectral"),
        ({"steps": LONG, "ImageType": VIRTUAL, "SeriesDescription": "VNCa"}, {}, {}, "not HU"),
        ({"steps": LONG, "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL", "MAT_SPECIFIC"]}, {}, {}, "not HU"),
        ({"steps": LONG, "Modality": "MR"}, {}, {}, "not CT"),
        ({"steps": LONG, "ImageType": ["DERIVED", "SECONDARY", "MIP"]}, {}, {}, "projection"),
        ({"steps": LONG, "RescaleType": "MGML"}, {}, {}, "not HU"),
        ({"steps": LONG, "PixelSpacing": [0, 0]}, {}, {}, "PixelSpacing"),
    ],
)
def test_ranking_and_its_reasons(source, out, loser, winner, options, why):
    study(source, series(**loser), series(offset=5, **winner))
    (row,) = jobs.inspect(source, **options).cases
    assert [(c["series"], c["state"] == "chosen") for c in row["candidates"]] == [
        ("series 2", True),
        ("series 1", False),
    ]
    assert why in row["candidates"][1]["why"]
    assert only(source, out, **options)[0].columns["series"] == "series 2"


@pytest.mark.parametrize("intercept", [0, -1024])
def test_masks_saved_as_ct_spend_no_recovery(source, out, intercept):
    masks = [series(LONG, RescaleIntercept=intercept) for _ in range(5)]
    for d in (d for mask in masks for d in mask):
        put(d, 255 * np.eye(20, 26, d.InstanceNumber) + intercept)
    study(source, *masks, series(ImageType=["DERIVED", "SECONDARY"]))
    outcome, _ = only(source, out)
    assert (outcome.state, outcome.columns["series"], outcome.run["policy_calls"]) == ("complete_agent", "series 6", 1)


@pytest.mark.parametrize("policy", ["auto", "fixed", "expert", "statistical"])
def test_ties(source, tmp_path, policy):
    study(source / "different", series(), series(offset=5))
    outcome, _ = only(source / "different", tmp_path / "a", policy=policy)
    if policy == "auto":
        assert outcome.review == ["series 1 was taken in a tie with series 2"]
    else:
        assert (outcome.state, "tie" in outcome.reason) == ("quarantined", True)
    study(source / "identical", series(), series())
    outcome, _ = only(source / "identical", tmp_path / "b", policy=policy, all_series=True)
    assert only(source / "identical", tmp_path / "c", policy=policy)[0].review == outcome.review == []


def test_an_absent_phase_is_quarantined_and_a_new_one_recomputes(source, out):
    study(source, series(SeriesDescription="arterial"), series(offset=40, SeriesDescription="portal venous"))
    values = [only(source, out, phase=phase, overwrite=True)[1].image[0, 0, 0] for phase in ("arterial", "venous")]
    assert values[1] - values[0] == 40
    assert "delayed was asked for" in only(source, out.with_name("other"), phase="delayed")[0].reason
    with pytest.raises(jobs.UsageError, match="not a phase"):
        only(source, out, phase="moon")


@pytest.mark.parametrize(
    ("description", "phase"),
    [
        *((text, "non_contrast") for text in ("PRE LIVER", "Abd_non-contrast", "Nativ 3.0", "ABD W/O CONTRAST")),
        *((text, "arterial") for text in ("ART PHASE", "Leber arteriell", "3 phase liver arterial")),
        *((text, "portal_venous") for text in ("Portal Venous 2.0 B30f", "ABD_PV", "venös")),
        *((text, "delayed") for text in ("3 min delay", "Late phase", "DELAYED")),
        *((text, "multi") for text in ("Recon 2: LIVER 3 PHASE (AP)", "arterial and venous", "Triphasic")),
        *((text, None) for text in ("HEART", "pre-op planning", "CT AP", "ventricle", "Pelvis", "lateral")),
        *((text, "multi") for text in ("ABD W/WO", "CT with and without contrast", "PRE/POST", "wo w IV con")),
        *((text, "non_contrast") for text in ("PRE W/ ORAL", "Abdomen W/WO Pre", "ABD W WO NON CONTRAST")),
        ("W/WO portal", "portal_venous"),
        ("Late venous", "portal_venous"),
        ("late arterial", "late_arterial"),
    ],
)
def test_descriptions(description, phase):
    assert words.phase(description) == phase


def test_options_that_rule_out_every_case_leave_earlier_results_alone(source, out):
    study(source, series())
    recipe = prepare(source, out).recipe
    with pytest.raises(jobs.UsageError, match="earlier results were kept"):
        prepare(source, out, phase="delayed", overwrite=True)
    assert (jobs.open_cohort(out).recipe, jobs.verify(out, progress=False)) == (recipe, {})


def test_a_broken_series_gives_way_and_says_so(source, out):
    study(source, series(LONG), series(), series(offset=3, steps=(2.5,) * 10))
    path = source / "s1" / "004.dcm"
    path.write_bytes(path.read_bytes()[:-100])
    outcome, _ = only(source, out)
    assert (outcome.columns["series"], "004.dcm" in outcome.review[0]) == ("series 2", True)
    states = [outcome.state for outcome in prepare(source, out, **NATIVE, all_series=True, overwrite=True).outcomes]
    assert sorted(states) == ["complete_agent", "complete_agent", "quarantined"]


def test_only_one_file_says_who_the_patient_is(source, out):
    secrets = ["Quixote", "Alonso", "MRN7741", "19470929", "20190314", "ACQ5521", "Toledo"]
    private = {"SeriesDescription": "Toledo Quixote arterial", "InstitutionName": "Toledo"}
    write(source / "Quixote_MRN7741" / "20190314", series(**private))
    for n, name in enumerate(["Quixote_{}.dcm", "MRN7741.{}", "IM20190314{}.dcm", "Toledo{}"]):
        path = write(source / "Alonso" / str(n), series(study=n, **private), name)[3]
        path.write_bytes(path.read_bytes()[: -99 if n else 140])
    results = [ctprep("prepare", source, out), ctprep("status", out), ctprep("inspect", source, "--json")]
    assert results[0].returncode == 3
    said = "".join(result.stdout + result.stderr for result in results)
    said += json.dumps([inspect_series(case).view for case in discover(source).cases])
    for file in out.rglob("*"):
        said += str(file) + (file.read_text("latin-1") if file.is_file() and file.name != "sources.csv" else "")
    assert [secret for secret in secrets if secret.casefold() in said.casefold()] == []
    tags = {row["tag"]: row["file"] for row in table(out / "sources.csv")}
    named = [tags[o.reason.partition("file ")[2][:8]] for o in jobs.open_cohort(out).quarantined]
    assert sorted(path.rpartition("/")[2] for path in named) == [
        "IM201903143.dcm",
        "MRN7741.3",
        "Quixote_3.dcm",
        "Toledo3",
    ]
    assert "Quixote_MRN7741" in ctprep("inspect", source, "--paths").stdout


def test_names_are_stable_and_a_rerun_reads_no_header(source, out, monkeypatch):
    write(source / "a", series(study="../../a"))
    (name,) = [case.name for case in prepare(source, out, **NATIVE)]
    read, original = [], index._read_file
    monkeypatch.setattr(index, "_read_file", lambda path, kind: read.append(path) or original(path, kind))
    assert (prepare(source, out, **NATIVE).outcomes[0].resumed, read) == (True, [])
    shutil.move(source / "a", source / "test")
    write(source / "b", series(study="b", PatientID="other", offset=5))
    cohort = prepare(source, out, **NATIVE)
    assert (len(cohort), cohort[name].split) == (2, "test")


def test_a_changed_slice_is_noticed(source, out):
    slices = series()
    write(source, slices)
    only(source, out)
    slices[5].RescaleIntercept = -1000
    write(source, slices)
    assert np.ptp(np.diff(only(source, out)[1].image[4:7, 0, 0])) > 45


def test_a_manifest_of_dicom_folders(source, out):
    write(source / "a", series(study="a"))
    write(source / "both" / "b", series(study="b"))
    write(source / "both" / "c", series(study="c"))
    (source / "m.csv").write_text("case,image,split\none,a,test\n,both/b,\nmany,both,\nnone,gone,\n")
    outcomes = prepare(source / "m.csv", out, **NATIVE).outcomes
    assert [(o.case[:6], o.is_complete) for o in outcomes] == [("many", 0), ("none", 0), ("one", 1), ("study-", 1)]
    assert "2 DICOM studies" in outcomes[0].reason


def test_many_headers_are_read_by_the_workers(source, out):
    template = series(size=(8, 8))
    for n in range(130):
        slices, identity = copy.copy(template), {"StudyInstanceUID": uid(n % 2), "SeriesInstanceUID": uid()}
        for d in slices:
            d.update(identity)
        write(source / str(n), slices)
    result = ctprep("prepare", source, out, "--spacing", "native", "--intensity", "hu", "--workers", 2)
    assert (result.returncode, "Reading headers 1560/1560" in result.stderr) == (0, True)
    assert len(table(out / "sources.csv")) == 1 + 1560
