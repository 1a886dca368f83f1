"""Zip and tar archives as input give what their unpacked folders give."""

import csv
import io
import shutil
import tarfile
import zipfile

import dicoms
import pytest
from ctprep import jobs
from ctprep.jobs.slurm import submitting
from ctprep.jobs.slurm.steps import run_step
from ctprep.storage.archives import unpack as unpacking
from ctprep.storage.archives.scratch import opened, origins
from ctprep.storage.archives.scratch import unpacking as within_scratch
from ctprep.storage.archives.unpack import Allowance, BadArchive, unpack
from ctprep.storage.discovery.find import discover
from ctprep.storage.errors import UsageError
from helpers import add_case, prepare


def zipped(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def tarred(path, files, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(data, str):
                info.type, info.linkname, data = tarfile.SYMTYPE, data, b""
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()}


def unpacked(archive):
    unpack(archive, folder := archive.with_name("unpacked"), Allowance.of(archive))
    return contents(folder)


FILES = {"a/1.dcm": bytes(range(256)) * 4, "a/2.dcm": bytes(range(255, -1, -1)) * 4, "b": b"b"}


@pytest.mark.parametrize("mode", ["zip", "w", "w:gz", "w:bz2", "w:xz"])
def test_every_format_is_unpacked_whatever_its_name_and_no_cut_goes_unnoticed(tmp_path, mode):
    path = zipped(tmp_path / "x.tar", FILES) if mode == "zip" else tarred(tmp_path / "x.zip", FILES, mode)
    assert unpacked(path) == FILES
    shutil.rmtree(tmp_path / "unpacked")
    data = path.read_bytes()
    for size in range(0, 4097, 256) if mode == "w" else range(0, len(data) - 1, 17):
        path.write_bytes(data[:size])
        with pytest.raises(BadArchive, match="truncated"):
            unpacked(path)
        assert not (tmp_path / "unpacked").exists()


@pytest.mark.parametrize("filler", [b"\0", b"x"])
def test_a_damaged_tar_header_is_not_taken_for_the_end(tmp_path, filler):
    data = tarred(path := tmp_path / "x.tar", FILES).read_bytes()
    path.write_bytes(data[:1536] + filler * 512 + data[2048:])
    with pytest.raises(BadArchive, match="damaged"):
        unpacked(path)


@pytest.mark.parametrize(
    "files", [{"../out": b"x"}, {"a\\..\\..\\out": b"x"}, {"l": "../x.tar"}, {"l": ".", "l/f": b""}]
)
def test_nothing_is_written_or_read_outside_the_folder(tmp_path, files):
    with pytest.raises(BadArchive):
        unpacked(tarred(tmp_path / "x.tar", files))
    assert [file.name for file in tmp_path.iterdir()] == ["x.tar"]


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_windows_paths_repeated_names_and_inner_links_are_kept(tmp_path):
    with zipfile.ZipFile(
        zipped(tmp_path / "x.zip", {"C:\\a\\IM1": b"1", "/b": b"3", "__MACOSX/c": b""}), "a"
    ) as archive:
        archive.writestr("a/IM1", b"2")
    assert unpacked(tmp_path / "x.zip") == {"a/IM1": b"1", "a/2-IM1": b"2", "b": b"3"}
    shutil.rmtree(tmp_path / "unpacked")
    assert unpacked(tarred(tmp_path / "x.tar", {"a/l": "../b", "b": b"3"})) == {"a/l": b"3", "b": b"3"}


def test_expansion_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "ALWAYS_ALLOWED_BYTES", 10**5)
    for path in (zipped(tmp_path / "x.zip", big := {"a": bytes(10**6)}), tarred(tmp_path / "x.tgz", big, "w:gz")):
        with pytest.raises(BadArchive, match="100 times its size"):
            unpacked(path)
    for depth in range(4):
        zipped(tmp_path / "nest.zip", {"in.zip": (tmp_path / "nest.zip").read_bytes()} if depth else {"a": b"a"})
    with within_scratch():
        assert "inside 3 other archives" in discover(tmp_path / "nest.zip").cases[0].scans[0].problem.cause


def test_a_path_leads_through_archives_and_back(tmp_path):
    inner = zipped(tmp_path / "inner.zip", {"inner/f": b"f"}).read_bytes()
    path = zipped(tmp_path / "outer.zip", {"d/inner.zip": inner}) / "d/inner.zip/inner/f"
    with within_scratch():
        assert (found := opened(path)).read_bytes() == b"f"
        assert origins()(found) == path
    assert not found.exists()


@pytest.fixture
def scans(tmp_path):
    from ctprep.engine.volumes.phantoms import write_cohort

    write_cohort(tmp_path / "all")
    files = contents(tmp_path / "all")
    first = sorted(name.split("/")[1] for name in files if name.startswith("imagesTr"))[:2]
    return {name: data for name, data in files.items() if name.endswith((*first, "dataset.json"))}


def test_an_archive_beside_its_unpacked_files_adds_no_case(tmp_path, scans):
    with zipfile.ZipFile(zipped(tmp_path / "in/set.zip", scans)) as archive:
        archive.extractall(tmp_path / "in/set")
    with within_scratch():
        dataset = discover(tmp_path / "in")
    assert len(dataset.cases) == 2 and "already lie beside" in dataset.notes[-1]


def test_a_cohort_from_archives_resumes_grows_and_replays(tmp_path, scans, inline):
    source, out, options = tmp_path / "in", tmp_path / "out", {"spacing": 6, "progress": False}
    last = max(name for name in scans if name.startswith("imagesTr")).split("/")[1]
    for folder in ("imagesTr", "labelsTr"):
        zipped(source / f"{folder}.zip", {n: d for n, d in scans.items() if n.startswith(folder) and last not in n})
    (source / "dataset.json").write_bytes(scans["dataset.json"])
    (source / "Mustermann.zip").write_bytes(b"PK\3\4 cut short")
    cohort = jobs.prepare(source, out, **options)
    assert len(cohort) == 1 and cohort[0].classes and cohort.exit_code == 3
    assert not list(out.glob(".ctprep-*"))
    assert [name for name, data in contents(out).items() if b"Mustermann" in data] == ["sources.csv"]
    with (out / "sources.csv").open() as file:
        assert f"{source}/imagesTr.zip/imagesTr/{cohort[0].name}.nii.gz" in [r["file"] for r in csv.DictReader(file)]
    tarred(source / "more.tar", {name: data for name, data in scans.items() if last in name})
    grown = jobs.prepare(source, out, **options)
    assert [outcome.resumed for outcome in grown.outcomes if outcome.is_complete] == [True, False]
    again = jobs.replay(out, tmp_path / "again", progress=False)
    assert [outcome.columns["replay"] for outcome in again.outcomes] == ["identical"] * 2
    jobs.inspect(source, manifest=tmp_path / "cases.csv", voxels=0, progress=False)
    listed = jobs.inspect(tmp_path / "cases.csv", voxels=0, progress=False).cases
    assert [case["masks"] for case in listed if "reason" not in case] == [1, 1]
    with pytest.raises(UsageError, match=r"Mustermann\.zip cannot be used: it is truncated"):
        jobs.prepare(source / "Mustermann.zip", tmp_path / "none", **options)


def test_zipped_dicom_from_a_manifest_runs_as_slurm_steps_and_leaves_no_copy(tmp_path, inline, monkeypatch):
    monkeypatch.setattr(submitting, "_require", lambda *_, **__: "1")
    monkeypatch.setattr(shutil, "which", lambda name: name == "sbatch")
    dicoms.write(tmp_path / "plain", dicoms.series())
    zipped(tmp_path / "study/series.zip", contents(tmp_path / "plain"))
    (tmp_path / "bad.zip").write_bytes(b"PK\3\4")
    (tmp_path / "m.csv").write_text("case,image\na,study/series.zip\nb,study\nc,bad.zip\nd,plain")
    submission = jobs.submit(jobs.specify("prepare", tmp_path / "m.csv", out := tmp_path / "out", **dicoms.NATIVE))
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    for step in submission.scripts:
        run_step(step, out)
    cohort = jobs.open_cohort(out)
    assert all((cohort[name].image[:] == cohort["d"].image[:]).all() for name in "ab")
    assert "archive that cannot be used" in cohort.quarantined[0].reason
    assert not list(out.glob(".ctprep-*"))
    headers = (out / ".cache/headers").read_bytes()
    assert jobs.prepare(tmp_path / "m.csv", out, progress=False, **dicoms.NATIVE).outcomes[0].resumed
    assert (out / ".cache/headers").read_bytes() == headers


@pytest.mark.parametrize("fault", ["half-copied archive", "unmounted share"])
def test_results_stay_while_their_input_cannot_be_read(tmp_path, source, out, inline, fault):
    add_case(source, "near")
    add_case(share := tmp_path / "share", "far", seed=1)
    if fault == "unmounted share":
        (source / "site").symlink_to(share)
    else:
        zipped(archive := source / "site.zip", contents(share))
    assert [case.name for case in prepare(source, out)] == ["far", "near"]
    shutil.rmtree(share) if fault == "unmounted share" else archive.write_bytes(archive.read_bytes()[:9000])
    cohort = prepare(source, out)
    assert (sorted(case.name for case in cohort), cohort.exit_code, jobs.verify(out)) == (["far", "near"], 3, {})
    assert not (out / "retired").exists()
    (source / ("site" if fault == "unmounted share" else "site.zip")).unlink()
    assert [case.name for case in prepare(source, out)] == ["near"]
