"""Scans without masks, through real MONAI bundles with tiny networks."""

import os
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import bundles
import livers
import numpy as np
import psutil
import pytest
from ctprep import jobs
from ctprep.engine.segmenting import bundles as monai_bundles
from ctprep.engine.segmenting import segmenter
from ctprep.engine.segmenting.model_process import call_apart, end_kept_models
from ctprep.storage.errors import UsageError
from helpers import ctprep, is_alive, needs, save, session, table, wait_for


@pytest.fixture
def here(monkeypatch, inline):
    """Models run in this process, which spares each call the import of torch."""
    for module in (segmenter, monai_bundles):
        monkeypatch.setattr(module, "call_apart", lambda function, *_: function())
    monkeypatch.setattr(sys, "path", list(sys.path))
    needs("ignite")


def assert_same_masks(case, expected):
    for name in ("liver", "tumor", "portal", "hepatic"):
        truth = expected.mask(name) & ~expected.mask("portal") if name == "liver" else expected.mask(name)
        np.testing.assert_array_equal(case.mask(name), truth)
    for row, given in zip(*(c.records["execution"]["lesions"] for c in (case, expected)), strict=True):
        assert row == given | {"mean_hu": bundles.LEVELS["tumor"], "sd_hu": 0}


def test_the_command_segments_with_a_bundle_that_takes_prompts(source, out, tmp_path):
    needs("ignite")
    masks, bundle = livers.phantom(), bundles.write_bundle(tmp_path / "my @bundle", is_prompted=True)
    save(source / "bare.nii.gz", bundles.scan(masks), livers.AFFINE)
    livers.write(source / "given", masks)
    assert ctprep("liver", source, out, "--segmenter", bundle).returncode == 0
    cohort = jobs.open_cohort(out)
    assert_same_masks(cohort["bare"], cohort["given"])
    bare, given = table(out / "cases.csv")
    assert (bare["segmenter"], given["segmenter"]) == ("my @bundle", "")
    assert "model-labelled" in bare["notes"]
    assert not list(out.rglob("*.nii.gz"))


@pytest.mark.parametrize("is_prompted", [True, False])
def test_a_model_is_loaded_once_and_each_scan_gets_its_own_masks(here, monkeypatch, source, out, tmp_path, is_prompted):
    torch, bundle = needs("torch"), bundles.write_bundle(tmp_path / "bundle", is_prompted)
    config = bundle / "configs/inference.json"
    config.write_text(config.read_text().replace('"Dataset"', '"CacheDataset"'))
    phantoms = [livers.phantom(), {name: mask[::-1] for name, mask in livers.phantom().items()}]
    for n, masks in enumerate(phantoms):
        save(source / f"imagesTs/bare{n}.nii.gz", bundles.scan(masks), livers.AFFINE)
        livers.write(source / f"given{n}", masks)
    monkeypatch.setattr(torch, "load", load := Mock(wraps=torch.load))
    monkeypatch.setattr(torch.nn.Conv3d, "reset_parameters", build := Mock())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    cohort = livers.liver(source, out, segmenter=bundle, device="auto", review=False)
    assert (load.call_count, build.call_count) == (1, 1)
    for n in range(2):
        assert_same_masks(cohort[f"bare{n}"], cohort[f"given{n}"])
    assert "on the CPU, since torch sees no GPU" in str(cohort.outcomes[0].notes)


def test_a_models_process_is_kept_until_it_fails_or_is_not_needed(tmp_path):
    def call(function=os.getpid, model="a"):
        return call_apart(function, tmp_path, {}, model)

    assert (first := call()) == call()
    with pytest.raises(ChildProcessError):
        call(partial(int, "x"))
    second, other = call(), call(model="b")
    assert [psutil.pid_exists(pid) for pid in (first, second, other)] == [False, False, True]
    end_kept_models()
    assert not psutil.pid_exists(other)


def test_resume_and_replay_follow_the_weights(here, source, out, tmp_path):
    masks, bundle = livers.phantom(), bundles.write_bundle(tmp_path / "plain", is_prompted=False)
    save(source / "imagesTs/bare.nii.gz", bundles.scan(masks), livers.AFFINE)
    save(source / "imagesTs/head.nii.gz", np.where(masks["liver"], 900, -1000).astype(np.int16))
    livers.write(source / "given", masks)
    cohort = livers.liver(source, out, segmenter=bundle)
    assert_same_masks(cohort["bare"], cohort["given"])
    assert "plain found no liver in it" in cohort.outcomes[2].reason
    assert [o.resumed for o in livers.liver(source, out, segmenter=bundle).outcomes[:2]] == [True, True]
    assert [o.columns["replay"] for o in jobs.replay(out, tmp_path / "same", progress=False).outcomes] == [
        "identical"
    ] * 2

    needs("torch").save(bundles.nearest_level([-1000, 60, -400, 180, 300]), bundle / "models/model.pt")
    assert "gave other masks" in jobs.replay(out, tmp_path / "other", progress=False).outcomes[0].reason
    bare, given, _ = livers.liver(source, out, segmenter=bundle).outcomes
    assert (bare.resumed, bare.columns["lesions"], given.resumed) == (False, 0, True)


def test_vista3d_is_downloaded_once_and_only_when_it_is_named_and_needed(here, monkeypatch, source, out, tmp_path):
    calls = []

    def download(name, version, folder, *_, **__):
        calls.append(name)
        bundles.write_bundle(Path(folder) / name, is_prompted=True)

    monkeypatch.setattr(needs("monai.bundle"), "download", download)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    livers.write(source / "given", livers.phantom())
    livers.liver(source, out, segmenter="vista3d")
    save(source / "imagesTr/bare.nii.gz", bundles.scan(livers.phantom()), livers.AFFINE)
    assert "--segmenter" in livers.liver(source, tmp_path / "plain").outcomes[0].remedy
    assert not calls
    for _ in range(2):
        cohort = livers.liver(source, out, segmenter="VISTA3D")
    assert calls == ["vista3d"]
    assert_same_masks(cohort["bare"], cohort["given"])


def test_what_is_no_segmenter_is_refused_before_anything_is_written(source, out, tmp_path):
    bundle = bundles.write_bundle(tmp_path / "bundle", is_prompted=False)
    for given, labels, words in (
        ("vista", None, "Choose vista3d"),
        (source, None, "is no MONAI bundle"),
        (bundle, "ignore=liver", "--labels liver=NAME"),
    ):
        with pytest.raises(UsageError, match=words):
            livers.liver(source, out, segmenter=given, labels=labels)
    (bundle / "configs/metadata.json").write_text("{}")
    with pytest.raises(UsageError, match="does not name the model's classes"):
        livers.liver(source, out, segmenter=bundle)
    assert not out.exists()


@pytest.mark.parametrize(
    ("call", "words"), [(partial(int, "x"), "ValueError: invalid"), (partial(os._exit, 7), "status 7")]
)
def test_a_model_that_fails_says_how(tmp_path, call, words):
    with pytest.raises(ChildProcessError, match=words):
        call_apart(call, tmp_path, {})


def test_a_model_ends_with_its_worker(tmp_path):
    code = "from ctprep.engine.segmenting.model_process import *; import functools, time\n"
    code += "call_apart(functools.partial(time.sleep, 300), Path(sys.argv[1]), {})"
    with session([sys.executable, "-c", code, tmp_path]) as worker:
        (model,) = wait_for(lambda: [c for c in psutil.Process(worker.pid).children() if os.getsid(c.pid) == c.pid])
        worker.kill()
        wait_for(lambda: not is_alive(model), 30)


@pytest.mark.skipif(not os.environ.get("CTPREP_TEST_TOTALSEGMENTATOR"), reason="takes a minute, and needs its extra")
def test_totalsegmentator_itself_with_tiny_networks(monkeypatch, source, out, tmp_path):
    import nnunets

    monkeypatch.setenv("TOTALSEG_WEIGHTS_PATH", str(nnunets.write_weights(tmp_path / "weights")))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    masks = {name: mask.repeat(2, 0).repeat(2, 1).repeat(2, 2) for name, mask in livers.phantom().items()}
    save(source / "imagesTs/another.nii.gz", bundles.scan(masks)[::-1], livers.AFFINE)
    save(source / "imagesTs/bare.nii.gz", bundles.scan(masks), livers.AFFINE)
    livers.write(source / "given", masks)
    cohort = livers.liver(source, out, segmenter="totalsegmentator")
    assert [outcome.reason for outcome in cohort.outcomes] == [""] * 3
    assert (cohort["another"].mask("tumor") != cohort["bare"].mask("tumor")).any()
    for ours, given in (("liver", "liver"), ("tumor", "tumor"), ("portal", "portal"), ("vessel", "hepatic")):
        found, truth = cohort["bare"].mask(ours), cohort["given"].mask(given)
        assert 2 * (found & truth).sum() / (found.sum() + truth.sum()) > 0.7, ours
