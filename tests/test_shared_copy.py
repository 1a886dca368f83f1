"""`export --format zarr`: the copy works like the original, and holds nothing that leads back to it."""

import re
import tarfile
from pathlib import Path

import numpy as np
import pytest
from ctprep import jobs
from dicoms import series, write
from helpers import PLAIN, add_case, prepare, table

pytestmark = pytest.mark.usefixtures("inline")


def everything(folder):
    """The names of all files, and the text of those that are not shards."""
    files = [file for file in folder.rglob("*") if file.is_file()]
    text = (file.read_text() for file in files if "c" not in file.parts and not file.name.startswith("c."))
    return " ".join([*(str(file.relative_to(folder)) for file in files), *text])


def assert_is_a_copy(out, dest):
    original, copy = jobs.open_cohort(out), jobs.open_cohort(dest)
    assert (jobs.verify(dest, progress=False), len(copy), copy.recipe) == ({}, len(original), original.recipe)
    for case in original:
        shared = copy[case.shared_name]
        assert (shared.split, shared.classes, shared.affine.tolist()) == (
            case.split,
            case.classes,
            case.affine.tolist(),
        )
        for layer in [*[None] * case.store.has_image, *case.store.layers, *case.store.derived]:
            np.testing.assert_array_equal(shared.layer(layer)[:], case.layer(layer)[:])
    return copy


def test_the_copy_has_the_voxels_and_patients_but_no_trace_of_the_source(source, out, tmp_path):
    add_case(source / "Toledo", "Sancho_Panza")
    add_case(source / "Toledo", "Dulcinea", split="Ts", seed=1)
    slices = series(SeriesNumber=48151)
    write(source / "Quixote" / "first", slices[:5] + slices[6:])
    write(source / "Quixote" / "second", series(study="later", offset=5))
    original = prepare(source, out, **PLAIN)
    dest = tmp_path / "copy"
    assert jobs.export(out, dest, "zarr", progress=False) == {}
    copy = assert_is_a_copy(out, dest)
    assert sorted(sum(other.patient == case.patient for other in copy) for case in copy) == [1, 1, 2, 2]
    assert [bool(row["review"]) for row in table(dest / "cases.csv")] == [
        bool(o.findings) for o in sorted(original.outcomes, key=lambda o: original[o.case].shared_name)
    ]
    secrets = {"Toledo", "Sancho", "Dulcinea", "Quixote", "MRN7741", "series 48151", "study-", str(tmp_path)}
    secrets |= {row["tag"] for row in table(out / "sources.csv") if row["tag"]}
    for case in original:
        secrets |= {*re.findall(r"\b[\da-f]{32}\b", str(case.records)), case.seal}
        secrets.discard(case.records["execution"]["output"]["digest"])
    said = everything(dest)
    assert [secret for secret in secrets if secret in said] == []


def test_exporting_again_keeps_the_names_and_leaves_out_a_damaged_case(source, out, tmp_path):
    for n in range(2):
        add_case(source, f"c{n}", seed=n)
    good, bad = prepare(source, out, **PLAIN)
    jobs.export(out, dest := tmp_path / "copy", "zarr", progress=False)
    max(bad.store.files, key=lambda file: file.stat().st_size).write_bytes(b"rot")
    assert list(jobs.export(out, dest, "zarr", progress=False)) == ["c1"]
    assert ([case.name for case in jobs.open_cohort(dest)], jobs.verify(dest, progress=False)) == (
        [good.shared_name],
        {},
    )


def test_the_other_jobs_and_format_1(tmp_path):
    with tarfile.open(Path(__file__).with_name("released") / "format-1-jobs.tar.xz") as archive:
        archive.extractall(old := tmp_path / "old", filter="data")
    for name in ("prepared", "measured", "aligned"):
        jobs.export(old / name, tmp_path / name, "zarr", progress=False)
        assert_is_a_copy(old / name, tmp_path / name)
        assert not re.search(r"scanned|later\b|base\.nii", everything(tmp_path / name))
    assert len(table(tmp_path / "measured" / "lesions.csv")) == len(table(old / "measured" / "lesions.csv")) > 0
    with pytest.raises(jobs.UsageError, match="zarr format is for"):
        jobs.export(old / "planned", tmp_path / "planned", "zarr", progress=False)
