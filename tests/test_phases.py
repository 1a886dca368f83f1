"""Phases told from enhancement or declared in a manifest, and the other columns of cases.csv."""

import csv
import tarfile
from dataclasses import replace

import dicoms
import nibabel
import numpy as np
import pytest
from ctprep import jobs
from ctprep.engine.policy import phase
from ctprep.engine.policy.series import SeriesPreference, inspect_series
from ctprep.engine.quality.enhancement import Enhancement, measure
from ctprep.engine.volumes.phantoms import write_cohort
from ctprep.jobs.executors import indexing
from ctprep.storage.dicom.headers.words import kernel_name, maker
from ctprep.storage.dicom.series import Series
from ctprep.storage.discovery.find import discover
from ctprep.storage.errors import Doubt
from helpers import SHARED, needs_shared


def trunk(aorta, liver, veins, seed=0):
    """A slice with 2 mm pixels: fat, back muscle, a vertebra with a bright rim, an aorta, and a liver with veins."""
    y, x = np.mgrid[-200:200:2, -200:200:2]
    plane = np.where(np.hypot(y / 120, x / 170) < 1, -100.0, -1000)
    veined = [(dy, dx, 5, veins) for dy in (-25, 15) for dx in (-115, -80)]
    for dy, dx, radius, hu in [
        (-5, -95, 62, liver),
        *veined,
        (85, 0, 12, 500),
        (45, 0, 22, 500),
        (45, 0, 18, 160),
        (5, 15, 12, aorta),
    ]:
        plane[np.hypot(y - dy, x - dx) < radius] = hu
    return plane + np.random.default_rng(seed).normal(0, 5, plane.shape)


@pytest.mark.parametrize(
    ("hu", "expected"),
    [
        ((42, 55, 42), ("non_contrast", True)),
        ((320, 60, 70), ("arterial", True)),
        ((220, 85, 180), ("late_arterial", False)),
        ((155, 110, 175), ("portal_venous", True)),
        ((155, 45, 170), ("portal_venous", True)),
        ((118, 90, 125), ("portal_venous", False)),
        ((95, 80, 95), ("delayed", False)),
    ],
)
def test_the_aorta_and_liver_are_measured_and_name_the_phase(hu, expected):
    found = measure([trunk(*hu, seed) for seed in range(3)])
    assert (found.aorta, found.liver) == pytest.approx(hu[:2], abs=4)
    assert phase.phase_of(found) == expected


def test_a_limb_has_no_phase():
    assert measure([trunk(150, 100, 160)[50:150, 60:140]] * 3) == Enhancement()


def told(case, *readings):
    scans = [replace(case.scans[0], traits=replace(case.scans[0].traits, enhancement=own)) for own in readings]
    return inspect_series(replace(case, scans=tuple(scans)), SeriesPreference(phase="portal_venous"))


def test_a_borderline_phase_is_for_review_and_a_wrong_or_later_one_is_refused(tmp_path, monkeypatch):
    dicoms.write(tmp_path, dicoms.series())
    (case,) = discover(tmp_path).cases
    assert [type(note) for note in told(case, (150, 100, 170)).notes["s1"]] == [str]
    assert [type(note) for note in told(case, (115, 90, 125)).notes["s1"]] == [Doubt]
    catalog = told(case, (300, 60, 80), (160, 110, 180), (132, 95, 135)).catalog
    assert catalog.choices["series"] == ("s2",)
    assert "arterial by clear enhancement (aorta 300 HU" in catalog.excluded["s1"].cause
    monkeypatch.setattr(Series, "decode", None)
    assert inspect_series(case, SeriesPreference("abdomen")).catalog.is_open  # no phase asked for: no voxel is read


@needs_shared
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("crlm_1004", ["portal_venous"]),
        ("liver_3slice_seg", ["non_contrast"]),
        ("sts_002_ct_pet_mr", [None]),
    ],
)
def test_real_series_have_the_phases_that_their_pictures_show(name, expected, tmp_path):
    """The expected phases are model-labelled."""
    with tarfile.open(SHARED / "dicom" / f"{name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    series = [s for case in discover(tmp_path).cases for s in case.scans if isinstance(s, Series)]
    assert [phase.phase_of(Enhancement(*phase.read_enhancement(s)))[0] for s in series] == expected


def test_makers_and_kernels_are_known_words_only():
    assert list(map(maker, ["GE MEDICAL SYSTEMS", "Siemens Healthineers", "Dr Meier", ""])) == [
        "GE",
        "Siemens",
        "other",
        "",
    ]
    assert list(map(kernel_name, ["I30f\\3", "BONEPLUS", "FC08-H", "Meier", ""])) == [
        "I30f 3",
        "BONEPLUS",
        "FC08-H",
        "other",
        "",
    ]


def table(path):
    with path.open() as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def test_a_manifest_declares_phases_and_its_other_columns_reach_only_the_table_and_cases(tmp_path, inline):
    write_cohort(tmp_path)
    first, second = sorted((tmp_path / "imagesTr").iterdir())[:2]
    slices = dicoms.series()
    for own in slices:
        own.Manufacturer, own.KVP, own.ConvolutionKernel, own.SliceThickness = "SIEMENS", 100, "B30f", 3
    dicoms.write(tmp_path / "d", slices)
    rows = [f"a,{first},Arterial,Mustermann,", f"a,{second},PV,,=1", f"b,{first},arterial,2,", "c,d,portal venous,3,"]
    (manifest := tmp_path / "m.csv").write_text("\n".join(["case,image,phase,grade,notes", *rows, "e,d,hepatic,,"]))
    options = {"phase": "portal_venous", "spacing": 3, "calibration": False, "progress": False}
    cohort, cells = jobs.prepare(manifest, out := tmp_path / "out", **options), table(out / "cases.csv")
    assert [case.manifest for case in cohort] == [{"grade": "Mustermann", "notes": "=1"}, {"grade": "3", "notes": ""}]
    assert "its phase is arterial" in cells["b"]["reason"] and "not one phase" in cells["e"]["reason"]
    assert (cells["a"]["manifest_notes"], cells["b"]["grade"], cells["a"]["phase_from"]) == ("'=1", "2", "manifest")
    spacing = nibabel.as_closest_canonical(nibabel.load(second)).header.get_zooms()[::-1]
    assert cells["a"]["source_spacing_zyx_mm"] == "x".join(f"{mm:.4g}" for mm in spacing)
    assert [cells["c"][name] for name in ("maker", "kvp", "kernel", "slice_thickness_mm")] == [
        "Siemens",
        "100.0",
        "B30f",
        "3.0",
    ]
    jobs.export(out, tmp_path / "shared", format="zarr", progress=False)
    files = [file for folder in (out, tmp_path / "shared") for file in folder.rglob("*") if file.is_file()]
    assert {file for file in files if b"Mustermann" in file.read_bytes()} == {
        out / "cases.csv",
        out / "manifest_columns.json",
    }
    manifest.write_text(manifest.read_text().replace("Mustermann", "1"))
    again = jobs.prepare(manifest, out, **options)
    assert again["a"].manifest["grade"] == "1" and again.outcomes[0].resumed
    jobs.inspect(manifest, manifest=tmp_path / "written.csv", voxels=0, progress=False)
    listed = discover(tmp_path / "written.csv").cases[0]
    assert [scan.traits.phase for scan in listed.scans] == ["arterial", "portal_venous"] and listed.columns[
        "grade"
    ] == "1"


def test_many_series_are_measured_on_the_workers_and_not_again(tmp_path, inline, monkeypatch):
    monkeypatch.setattr(indexing, "_SERIES_WORTH_A_CLUSTER", 1)
    monkeypatch.setattr(phase, "_read", {})
    monkeypatch.setattr(phase, "measure", lambda _: Enhancement(115, 90, 125))
    dicoms.write(tmp_path / "in", dicoms.series())
    for is_rerun in (False, True):
        cohort = jobs.prepare(tmp_path / "in", tmp_path / "out", phase="pv", progress=False, **dicoms.NATIVE)
        assert cohort.outcomes[0].resumed == is_rerun and "borderline" in cohort.outcomes[0].review[0]
        monkeypatch.setattr(phase, "_read", {})
        monkeypatch.setattr(phase, "measure", None)
