"""Who the server answers, what it refuses, uploads, and surfaces."""

import io
import json
import shutil
import threading
import zipfile

import dicoms
import livers
import numpy as np
import psutil
import pytest
from ctprep import jobs
from ctprep.engine.liver.kind import Liver
from ctprep.jobs import single_case
from helpers import save, table, wait_for
from served import Client, Refused, ball, served

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    livers.write(folder / "in/a", livers.phantom())
    return livers.liver(folder / "in", folder / "out").path


@pytest.fixture(scope="module")
def client(template):
    with served(template) as client:
        yield client


def test_it_listens_on_loopback_alone(client):
    listening = [own.laddr for own in psutil.Process().net_connections() if own.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == client.server.port] == ["127.0.0.1"]


@pytest.mark.parametrize("path", ["/", "/main.js", "/three.js", "/api/cases", "/api/skills/list", "/?token=wrong"])
def test_nothing_is_served_without_the_token(client, path):
    for given in (None, "Bearer wrong", "Bearer \xfc"):
        assert client.raw("GET", path, Authorization=given)[0].status == 401


def test_the_token_in_the_address_becomes_a_cookie_that_scripts_cannot_read(client):
    answer, _ = client.raw("GET", f"/?token={client.server.token}", Authorization=None)
    cookie = answer.getheader("set-cookie")
    assert (answer.status, answer.getheader("location"), "HttpOnly" in cookie) == (303, "./", True)
    page, _ = client.raw("GET", "/", Authorization=None, Cookie=cookie.partition(";")[0])
    assert page.status == 200
    assert "default-src 'self'" in page.getheader("content-security-policy")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "example.org"}, 403),
        ({"Host": "localhost.example.org"}, 403),
        ({"Host": "localhost:port"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec_Fetch_Site": "same-site"}, 403),
        ({"Content_Length": str(2**20 + 1)}, 413),
    ],
)
def test_other_hosts_and_pages_are_refused_even_with_the_token(client, headers, status):
    assert client.raw("GET", "/api/status", **headers)[0].status == status


@pytest.mark.parametrize(
    "path",
    [
        "/../folders.py",
        "/%2e%2e/folders.py",
        "/api/cases/a/files/..%2f..%2f..%2fsources.csv",
        "/api/cases/a/files/..",
        "/api/cases/..",
        "/api/cases/a/files/zarr.json",
        "/api/skills/results/..",
        "/sources.csv",
    ],
)
def test_no_path_leads_to_another_file(client, path):
    assert client.raw("GET", path)[0].status in (400, 404)


def test_a_case_s_own_page_runs_in_a_sandbox(client):
    answer, content = client.raw("GET", "/api/cases/a/files/scene.html")
    assert b"<canvas" in content
    assert answer.getheader("content-security-policy").startswith("sandbox allow-scripts;")


def test_skills_are_listed_run_and_reused(client):
    skill = next(
        own for own in client.get("skills/list") if own["scope"] == "case" and not own["parameters"].get("required")
    )
    first, second = (client.post("skills/run", skill=skill["name"], case="a") for _ in range(2))
    assert (first["reused"], second["reused"], first["mask_version"]) == (False, True, 0)
    assert client.get(f"skills/results/{first['id']}")["data"] == first["data"]
    assert "--llm-url" in json.loads(client.post("ask", question="How large is it?"))["error"]


def test_folders_and_ports_that_cannot_be_served_are_explained(client, template, tmp_path):
    (tmp_path / "notes.txt").touch()
    for folder, options, words in (
        (tmp_path, {}, "not empty"),
        (tmp_path / "absent", {}, "not a folder"),
        (template, {"plans": template}, "--plans"),
        (template, {"port": client.server.port}, "another --port"),
    ):
        with pytest.raises(jobs.UsageError, match=words):
            jobs.serve(folder, **options)
    with pytest.raises(Refused, match="serve an empty folder"):
        client.post("uploads/new")


def test_a_shared_copy_can_be_seen_and_not_changed(template, tmp_path):
    jobs.export(template, tmp_path / "copy", "zarr", progress=False)
    with served(tmp_path / "copy") as client:
        name = client.get("cases")["cases"][0][0]
        assert client.get(f"cases/{name}/meshes").startswith(b"glTF")
        with pytest.raises(Refused, match="not a mask that can be edited"):
            client.edit(name, ball("tumor", (5, 5, 5), 2))
        for path, body in ((f"cases/{name}/plan", {}), ("jobs", {"job": "plan"})):
            with pytest.raises(Refused, match="Serve th"):
                client.post(path, **body)


def upload(client, name, files, labels=""):
    client.post(f"uploads/{name}")
    for role, path in files.items():
        client.ask("PUT", f"uploads/{name}/{role}", path.read_bytes(), ending="".join(path.suffixes))
    client.post(f"uploads/{name}/finish", labels=labels)


def test_uploads_are_measured_and_a_bad_one_stops_no_other(tmp_path, source, out):
    masks, cut = livers.phantom(), tmp_path / "cut.nii.gz"
    livers.write(source, masks)
    scan = save(tmp_path / "Jane_Roe.nii.gz", livers.scan(masks), livers.AFFINE)
    labels = save(tmp_path / "map.nii", livers.as_map(masks), livers.AFFINE)
    own = {name: source / f"{name}.nii.gz" for name in masks}
    cut.write_bytes(scan.read_bytes()[:9000])
    out.mkdir()
    with served(out) as client:
        upload(client, "files", {"scan": scan, **own})
        with pytest.raises(Refused, match=r"not named \(3, 4\)"):
            upload(client, "map", {"scan": scan, "labels": labels}, "liver=1,tumor=2")
        upload(client, "map", {"scan": scan, "labels": labels}, "liver=1,tumor=2,portal=3,hepatic=4")
        upload(client, "cut", {"scan": cut, **own})
        client.post("jobs", job="resume")
        assert client.settle() == {}
        assert [row[1] for row in client.get("cases")["cases"]] == ["quarantined", "complete_agent", "complete_agent"]
        assert client.get("cases/cut")["remedy"]
        for name, words in (
            ("FILES", "never replaced"),
            ("map", "never replaced"),
            (".x", "letters"),
            ("=1", "letters"),
        ):
            with pytest.raises(Refused, match=words):
                client.post(f"uploads/{name}")
        upload(client, "cut", {"scan": scan, **own})
        client.post("jobs", job="resume")
        assert client.settle() == {}
    volumes = {(row["liver_ml"], row["tumor_ml"]) for row in table(out / "measured/cases.csv")}
    assert [tuple(map(float, pair)) for pair in volumes] == [
        pytest.approx([masks[k].sum() * 1.386e-3 for k in ("liver", "tumor")], abs=1e-4)
    ]
    assert (out / "uploads/.replaced/cut/scan.nii.gz").read_bytes() == cut.read_bytes()
    assert not any(b"Jane" in path.read_bytes() or "Jane" in str(path) for path in out.rglob("*") if path.is_file())


def test_zipped_dicom_is_uploaded_with_its_mask(tmp_path, out):
    dicoms.write(tmp_path / "study", dicoms.series())
    case = jobs.prepare(
        tmp_path / "study", tmp_path / "plain", spacing="native", intensity="hu", crop=False, progress=False
    )[0]
    mask = (case.image[:] > np.median(case.image[:])).astype(np.uint8)
    liver = save(tmp_path / "liver.nii.gz", mask, np.diag([-1, -1, 1, 1]) @ case.affine)
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for path in (tmp_path / "study").iterdir():
            archive.write(path, f"Roe^Jane/{path.name}")
    (tmp_path / "study.zip").write_bytes(packed.getvalue())
    out.mkdir()
    with served(out) as client:
        upload(client, "zipped", {"scan": tmp_path / "study.zip", "liver": liver})
        client.post("jobs", job="resume")
        assert client.settle() == {}
        assert "Jane" not in json.dumps([client.get("cases"), shown := client.get("cases/zipped")])
    assert shown["reason"] == ""
    assert np.array_equal(jobs.open_cohort(out / "measured")["zipped"].mask("liver"), mask)


def test_a_job_shows_its_progress_and_can_be_cancelled_and_resumed(source, out, monkeypatch):
    for name in "abc":
        livers.write(source / name, livers.phantom())
        livers.liver(source, out) if name == "a" else None
    go, load = threading.Event(), Liver.load
    monkeypatch.setattr(Liver, "load", lambda *given: go.wait(60) and load(*given))
    with served(out) as client:
        client.post("jobs", job="resume")
        progress = wait_for(lambda: (own := client.get("status")["progress"]) and own["title"] == "Measuring" and own)
        assert (progress["done"], progress["total"]) == (0, 2)
        client.post("jobs/cancel")
        go.set()
        assert "cancelled" in client.settle()[""]
        client.post("jobs", job="resume")
        client.post("jobs", job="plan")
        assert client.settle() == {}
    assert (len(jobs.open_cohort(out)), len(jobs.open_cohort(out / "planned"))) == (3, 3)


@pytest.fixture
def planned(template, out):
    shutil.copytree(template, out)
    with served(out) as client:
        assert client.get("cases/a/plan") == {"state": "absent"}
        client.post("cases/a/plan")
        assert client.settle() == {}
        yield client


def lifted(plan, millimetres):
    (best,) = (row for row in plan["surfaces"] if row["surface"] == "best")
    return [{"corners": p["corners"], "heights": np.add(p["heights"], millimetres).tolist()} for p in best["patches"]]


def test_a_dragged_surface_has_the_figures_that_plan_then_stores(planned, out):
    plan = planned.get("cases/a/plan")
    tried = planned.post("cases/a/plan/measure", cuts=lifted(plan, 1.5))
    assert not (out / "planned/edits").exists()
    planned.post("cases/a/plan/save", cuts=lifted(plan, 1.5), stamp=plan["stamp"])
    assert planned.settle() == {}
    with pytest.raises(Refused, match="409: Nothing was saved"):
        Client(planned.server, "two").post("cases/a/plan/save", cuts=lifted(plan, 3), stamp=plan["stamp"])
    ours, cohort = table(out / "planned/surfaces.csv"), jobs.plan(out, out / "planned", progress=False)
    assert (cohort.outcomes[0].resumed, table(out / "planned/surfaces.csv")) == (True, ours)
    assert tried["figures"] == {key: cohort.outcomes[0].columns[key] for key in tried["figures"]}
    assert tried["figures"]["resected_ml"] > plan["surfaces"][0]["resected_ml"]
    for cuts in ([], [{"corners": [[0, 0, 0]] * 3, "heights": [[0] * 4] * 4}], lifted(plan, 1e9)):
        with pytest.raises(Refused, match="400: This surface cannot be used"):
            planned.post("cases/a/plan/measure", cuts=cuts)


def test_a_surface_that_was_typed_by_hand_is_kept_as_a_version(planned, out):
    typed = jobs.edit(out / "planned", "a", "second").read_bytes()
    assert planned.get("cases/a/plan")["state"] == "void"
    planned.post("cases/a/plan")
    planned.settle()
    planned.post("cases/a/plan/save", cuts=lifted(plan := planned.get("cases/a/plan"), 1), stamp=plan["stamp"])
    kept = [path.read_bytes() for path in sorted(out.glob("planned/edits/a/versions/*/surface.csv"))]
    assert kept == [typed, (out / "planned/edits/a/surface.csv").read_bytes()]


def test_a_save_of_masks_voids_the_confirmation_and_its_sequence(planned, out):
    planned.post("cases/a/plan/confirm", surface="best", stamp=planned.get("cases/a/plan")["stamp"], force=True)
    planned.settle()
    assert planned.get("cases/a/plan")["sequence"]["steps"]
    assert [(row["confirmed"], row["sequence"]) for row in table(out / "planned/plans.csv")] == [("yes", "done")]
    planned.edit("a", ball("tumor", (13, 10, 31), 3))
    planned.save("a")
    plan, (row,) = planned.get("cases/a/plan"), table(out / "planned/plans.csv")
    assert (plan["is_confirmed"], plan["sequence"], row["confirmed"]) == (False, None, "no")
    assert "the masks have changed" in plan["refusal"] in row["sequence"]

    planned.edit("a", ball("tumor", (11, 18, 30), 50, erase=True))
    planned.save("a")
    assert "nothing to plan" in planned.get("cases/a/plan")["reason"]
    assert (table(out / "planned/plans.csv"), jobs.verify(out / "planned", progress=False)) == ([], {})


def test_a_crash_between_a_plan_and_its_rows_is_seen_and_mended(planned, out, monkeypatch):
    with monkeypatch.context() as crash:
        crash.setattr(single_case._Listing, "put", lambda *_: None)
        planned.post("cases/a/plan/confirm", surface="best", stamp=planned.get("cases/a/plan")["stamp"], force=True)
        planned.settle()
    assert "has not finished" in jobs.verify(out / "planned", progress=False)["a"]
    with served(out) as again:
        assert again.settle() == {}
    assert (table(out / "planned/plans.csv")[0]["sequence"], jobs.verify(out / "planned", progress=False)) == (
        "done",
        {},
    )


def test_a_folder_of_plans_shows_the_masks_and_changes_only_surfaces(planned, out):
    with served(out / "planned") as client:
        assert client.get("cases/a")["columns"]["lesions"] == 2
        with pytest.raises(Refused, match="not a mask that can be edited"):
            client.edit("a", ball("tumor", (5, 5, 5), 2))
        client.post("cases/a/plan/save", cuts=lifted(plan := client.get("cases/a/plan"), 1), stamp=plan["stamp"])
        assert (client.settle(), client.get("cases/a/plan")["selected"]) == ({}, "edited")
