"""The registry of skills: their values, refusals, range checks and cache, and a user's own skills."""

import json
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from urllib.parse import parse_qs

import jsonschema
import livers
import measured_folders
import numpy as np
import pytest
from ctprep import jobs
from ctprep.engine.corrections.saved import Corrections
from ctprep.engine.corrections.verdicts import add_verdict
from ctprep.jobs import SavedCase, SavedCohort, Skills, UsageError, Workspace, skill
from ctprep.jobs.results.cohort import read_run, write_run
from ctprep.jobs.single_case import apply_corrections
from helpers import PLAIN, add_case, prepare, stored, table
from measured_folders import BARE, BROKEN, FULL
from pydantic import BaseModel
from scipy import ndimage
from scipy.spatial.distance import cdist

MASKS, STEPS = livers.phantom(), np.abs(np.diag(livers.AFFINE)[:3])
VOXEL_ML = STEPS.prod() / 1000


@pytest.fixture
def folder(tmp_path_factory, tmp_path):
    return measured_folders.copy(tmp_path_factory, tmp_path)


@pytest.fixture
def skills(folder):
    return Skills(Workspace(folder))


def points(mask):
    return np.argwhere(mask) * STEPS


def lesion(number):
    pieces, _ = ndimage.label(MASKS["tumor"])
    return pieces == np.argsort(-np.bincount(pieces.ravel()))[number]


def delete_second_lesion(folder):
    case = jobs.open_cohort(folder)[FULL]
    tumor = (case.mask("tumor") & (case.layer("lesions")[:] != 2)).astype(np.uint8)
    Corrections.read(folder, FULL).save(case.store, [*MASKS], {"tumor": tumor}, [], "")
    apply_corrections(folder, FULL)


def test_every_skill_keeps_to_the_schemas_that_it_lists(skills):
    listed = {each["name"]: each for each in json.loads(json.dumps(skills.list()))}
    assert {"liver_analysis", "segmentation_modification", "plan_resection_sequence", "rank_cases"} <= {*listed}
    assert "liver_ml" in listed["rank_cases"]["parameters"]["properties"]["column"]["enum"]
    assert listed["tumor_vessel_distance"]["prerequisites"] == ["a tumour mask", "a vessel mask"]
    for name in (name for name in listed if not name.startswith("plan")):
        given = {"column": "liver_ml"} if "column" in listed[name]["parameters"]["properties"] else {}
        result = skills.run(name, FULL, given)
        jsonschema.validate(result.parameters, listed[name]["parameters"])
        jsonschema.validate(result.data, listed[name]["result"])
        assert result.case == (FULL if listed[name]["scope"] == "case" else None)


def test_measurements_are_those_of_the_masks(skills):
    whole = skills.run("liver_analysis", FULL)
    assert whole.data["liver_ml"] == pytest.approx(MASKS["liver"].sum() * VOXEL_ML)
    assert (whole.data["lesion_count"], whole.data["fragment_count"], whole.mask_version) == (2, 1, 0)
    assert (whole.grid.shape_zyx, whole.grid.spacing_zyx_mm) == ([22, 36, 60], pytest.approx([1.4, 1.1, 0.9]))
    for choice, number in (("largest", 1), (2, 2), ("smallest", 2)):
        (row,), own = skills.run("tumor_diameter", FULL, {"lesion": choice}).data["lesions"], points(lesion(number))
        assert (row["lesion"], row["diameter_mm"]) == (number, pytest.approx(cdist(own, own).max(), abs=1e-3))
    rows = skills.run("tumor_vessel_distance", FULL).data["distances"]
    true = sorted(
        (cdist(points(lesion(n)), points(MASKS[v])).min(), n, v) for n in (1, 2) for v in ("portal", "hepatic")
    )
    assert [(r["distance_mm"], r["lesion"], r["vessel"]) for r in rows] == [
        (pytest.approx(mm, abs=1e-3), n, v) for mm, n, v in true
    ]
    (portal,) = skills.run("vessel_volume", FULL, {"vessel": "portal"}).data["vessels"]
    assert (portal["volume_ml"], portal["pieces"]) == (pytest.approx(MASKS["portal"].sum() * VOXEL_ML), 2)
    assert skills.run("liver_analysis", BARE).data["lesion_count"] is None


def test_results_lead_to_their_slices_and_files(skills):
    result = skills.run("tumor_diameter", FULL, {"lesion": 1})
    assert result.links[0].address == "#case=Maria%20Smith%201961&lesion=1&slice=13"
    assert result.pictures == ["api/cases/Maria%20Smith%201961/files/lesion_1.png"]
    assert len(skills.run("slice_selection", FULL, {"count": 2}).pictures) == 2
    assert skills.run("three_d_reconstruction", FULL).links[0].address.endswith("/files/scene.html")


@pytest.mark.parametrize(
    ("name", "case", "parameters", "words"),
    [
        ("liver", FULL, {}, "No skill is called 'liver'. Choose from liver_analysis"),
        ("class_volumes", FULL, {}, "needs the results of 'ctprep prepare'"),
        ("liver_analysis", None, {}, "Name the case"),
        ("liver_analysis", "../x", {}, "no such case"),
        ("liver_analysis", BROKEN, {}, "not complete.*looks like tumor"),
        ("liver_analysis", FULL, {"lesion": 1}, "lesion: Extra inputs"),
        ("tumor_diameter", FULL, {"lesion": 0}, "greater than or equal to 1"),
        ("tumor_diameter", FULL, {"lesion": 3}, "no such lesion. It has 2"),
        ("tumor_diameter", BARE, {}, "no tumour mask"),
        ("vessel_volume", FULL, {"vessel": "vessel"}, "Choose from portal, hepatic"),
        ("plan_resection", FULL, {}, "no plan"),
        ("rank_cases", None, {"column": "age"}, "No case has a number in 'age'. Choose from liver_ml"),
        ("filter_cases", None, {"where": [{"column": "liver_ml", "op": ">", "value": float("nan")}]}, "finite"),
        ("segmentation_modification", FULL, {"delete_lesions": [0]}, "no such lesion"),
        ("segmentation_modification", FULL, {"accept_links": [-1]}, "no such link"),
        ("segmentation_modification", FULL, {"accept_links": [0], "reject_links": [0]}, "in both"),
        ("segmentation_modification", FULL, {"clicks": [{"voxel": [22, 0, 0]}]}, "outside the scan"),
        ("segmentation_modification", BARE, {"clicks": [{"voxel": [2, 0, 0]}]}, "need a scan"),
    ],
)
def test_a_call_that_cannot_be_answered_says_why(skills, name, case, parameters, words):
    with pytest.raises(UsageError, match=words):
        skills.run(name, case, parameters)


def test_a_proposal_is_an_address_and_changes_nothing(skills, folder):
    def files():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".cache" not in path.parts}

    before, given = files(), {"delete_lesions": [2], "reject_links": [0], "clicks": [{"voxel": [5, 6, 7]}]}
    place = parse_qs(skills.run("segmentation_modification", FULL, given).links[0].address[1:])
    assert place["case"] == [FULL]
    assert json.loads(place["propose"][0]) == [
        {"op": "delete_lesion", "lesion": 2},
        {"op": "link", "link": 0, "accept": False},
        {"op": "clicks", "structure": "tumor", "clicks": [{"voxel": [5, 6, 7], "positive": True}]},
    ]
    assert files() == before


def test_a_result_is_reused_until_the_case_is_saved(skills, folder):
    first, count = skills.run("tumor_diameter", FULL), skills.run("summarise_cases", None, {"column": "lesions"})
    other = skills.run("liver_analysis", BARE)
    assert not first.reused
    assert skills.run("tumor_diameter", FULL, {"lesion": None}) == first.model_copy(update={"reused": True})
    assert not skills.run("tumor_diameter", FULL, {"lesion": 1}).reused
    assert Skills(Workspace(folder)).run("tumor_diameter", FULL).reused
    delete_second_lesion(folder)
    after = skills.run("tumor_diameter", FULL)
    assert (after.reused, after.mask_version, len(after.data["lesions"])) == (False, 1, 1)
    assert (count.data["sum"], skills.run("summarise_cases", None, {"column": "lesions"}).data["sum"]) == (2, 1)
    assert skills.run("liver_analysis", BARE).id == other.id
    assert Skills(Workspace(folder)).result(first.id) == first


def test_a_damaged_or_unwritable_cache_costs_only_time(skills, folder):
    first = skills.run("liver_analysis", FULL)
    (file := folder / f".cache/skills/{first.id}.json").write_text("{")
    assert Skills(Workspace(folder)).run("liver_analysis", FULL) == first
    file.unlink()
    file.parent.rmdir()
    file.parent.touch()
    again = Skills(Workspace(folder))
    assert again.result(again.run("liver_analysis", FULL).id) == first
    with pytest.raises(UsageError, match="No result has the id"):
        again.result("../../run")


def test_cohort_queries_agree_with_plain_python_on_a_large_cohort(skills, folder):
    run, (model,) = read_run(folder), (o for o in jobs.open_cohort(folder).outcomes if o.case == FULL)
    volumes = {f"c{n}": float(ml) for n, ml in enumerate(np.random.default_rng(0).normal(1500, 300, 5000))}
    outcomes = [replace(model, case=name, columns={"liver_ml": ml}) for name, ml in volumes.items()]
    del run["cases"]
    write_run(folder, run, [*outcomes, replace(model, case="none", columns={"liver_ml": None, "review": "odd"})])
    large = [name for name, ml in volumes.items() if 1800 < ml <= 2000]
    where = [{"column": "liver_ml", "op": ">", "value": 1800}, {"column": "liver_ml", "op": "<=", "value": 2000}]
    found = skills.run("filter_cases", None, {"where": where, "limit": 5})
    assert (found.data["count"], [row["case"] for row in found.data["cases"]]) == (len(large), large[:5])
    assert found.warnings[0] == "1 of 5,001 cases have no liver_ml, and are left out"
    ranking = skills.run("rank_cases", None, {"column": "liver_ml", "order": "lowest", "top": 3}).data["ranking"]
    assert [row["case"] for row in ranking] == sorted(volumes, key=volumes.get)[:3]
    summary = skills.run("summarise_cases", None, {"column": "liver_ml"}).data
    true = [of(volumes.values()) for of in (statistics.mean, statistics.median, statistics.stdev, max)]
    assert [summary[name] for name in ("mean", "median", "sd", "max")] == pytest.approx(true)
    assert skills.run("filter_cases", None, {"among": "flagged"}).data["cases"] == [{"case": "none", "mask_version": 0}]


def test_cohort_queries_follow_the_verdicts(skills, folder):
    def among(group):
        return [row["case"] for row in skills.run("filter_cases", None, {"among": group}).data["cases"]]

    assert (among("undecided"), among("quarantined"), among("accepted")) == ([FULL, BARE], [BROKEN], [])
    assert skills.run("summarise_cases", None, {"column": "liver_ml", "among": "accepted"}).data["mean"] is None
    add_verdict(folder, FULL, "accepted", jobs.open_cohort(folder)[FULL].seal)
    add_verdict(folder, BARE, "rejected", "")
    assert (among("undecided"), among("accepted"), among("rejected")) == ([], [FULL], [BARE])
    assert skills.run("filter_cases").warnings == ["a reviewer has rejected 1 of these cases"]
    delete_second_lesion(folder)
    assert (among("undecided"), among("accepted")) == ([FULL], [])


def test_a_plan_counts_only_while_it_is_current_and_its_order_only_once_confirmed(folder, inline):
    jobs.plan(folder, planned := folder.parent / "planned", margin=1, progress=False, device="cpu")
    skills = Skills(Workspace(folder, planned))
    (row,), result = table(planned / "plans.csv"), skills.run("plan_resection", FULL)
    assert (result.data["remnant_ml"], result.data["confirmed"]) == (float(row["remnant_ml"]), "no")
    assert result.pictures == ["api/cases/Maria%20Smith%201961/plan/files/best.jpg"]
    with pytest.raises(UsageError, match="no surface has been confirmed"):
        skills.run("plan_resection_sequence", FULL)
    jobs.confirm(planned, FULL, force=True)
    jobs.plan(folder, planned, margin=1, progress=False, device="cpu")
    assert skills.run("plan_resection", FULL).data["confirmed"] == "yes"
    minutes = float(table(planned / "plans.csv")[0]["minutes"])
    assert skills.run("plan_resection_sequence", FULL).data["minutes"] == minutes
    alone = Skills(Workspace(planned))
    assert alone.run("plan_resection_sequence", FULL).data["minutes"] == minutes
    (planned / "edits" / FULL / "confirmed.json").unlink()
    with pytest.raises(UsageError, match=r"no plan|no cutting order"):
        alone.run("plan_resection_sequence", FULL)
    jobs.plan(folder, planned, margin=1, progress=False, device="cpu")
    assert skills.run("plan_resection", FULL).data["confirmed"] == "no"
    delete_second_lesion(folder)
    with pytest.raises(UsageError, match="no plan that is up to date"):
        skills.run("plan_resection", FULL)
    jobs.plan(folder, planned, margin=1, progress=False, device="cpu")
    assert [each.run("plan_resection", FULL).mask_version for each in (skills, alone)] == [1, 1]


def test_a_prepared_cohort_has_its_own_skills(source, out, inline):
    add_case(source, "a")
    name = prepare(source, out, **PLAIN)[0].classes[2]
    skills = Skills(Workspace(out))
    assert "liver_analysis" not in [each["name"] for each in skills.list()]
    (row,) = skills.run("class_volumes", "a", {"name": name.upper()}).data["classes"]
    assert row["volume_ml"] == pytest.approx((stored(out, "a")[1] == 2).sum() * 1.5**3 / 1000)
    with pytest.raises(UsageError, match="no such class"):
        skills.run("class_volumes", "a", {"name": "spleen"})


def test_an_empty_folder_has_no_cases_and_stays_empty(tmp_path):
    assert Skills(Workspace(tmp_path)).run("filter_cases").data["count"] == 0
    assert not [*tmp_path.iterdir()]


class Share(BaseModel):
    share_percent: float


OWN_MODULE = '''
from ctprep.jobs import SavedCase, skill
from pydantic import BaseModel

class Burden(BaseModel):
    voxels: int

@skill("tumor")
def burden(case: SavedCase, times: int = 1) -> Burden:
    """The number of tumour voxels."""
    return Burden(voxels=times * int(case.stored.mask("tumor").sum()))
'''


def test_a_user_adds_a_skill_by_naming_its_module(folder, monkeypatch):
    (folder.parent / "my_own_skills.py").write_text(OWN_MODULE)
    monkeypatch.syspath_prepend(folder.parent)
    monkeypatch.setenv("CTPREP_SKILLS", "my_own_skills")
    skills = Skills(Workspace(folder))
    assert skills.list()[-1]["description"] == "The number of tumour voxels."
    assert skills.run("burden", FULL, {"times": 2}).data == {"voxels": 2 * MASKS["tumor"].sum()}
    for name, words in (("no_such_module", "must be on PYTHONPATH"), ("json", "holds none")):
        monkeypatch.setenv("CTPREP_SKILLS", name)
        with pytest.raises(UsageError, match=words):
            Skills(Workspace(folder))


def test_a_skill_that_is_declared_wrongly_says_what_it_lacks(folder):
    def untyped(case: SavedCase, size) -> Share:
        """Words."""

    def filter_cases(cohort: SavedCohort) -> Share:
        """Words."""

    with pytest.raises(UsageError, match="a type for each parameter"):
        skill()(untyped)
    with pytest.raises(UsageError, match="'spleen' is no prerequisite"):
        skill("spleen")
    with pytest.raises(UsageError, match="needs a SavedCase"):
        skill("tumor")(filter_cases)
    with pytest.raises(UsageError, match="Two skills are called filter_cases"):
        Skills(Workspace(folder), [skill()(filter_cases)])


def test_an_unusual_value_gets_a_warning_and_an_impossible_one_is_dropped(folder):
    @skill()
    def share(cohort: SavedCohort, of: str) -> Share:
        """Gives what it is told."""
        return Share(share_percent=float(of))

    skills = Skills(Workspace(folder), [share])
    assert skills.run("tumor_diameter", FULL).warnings == ["lesion 2: volume_ml is outside 0.1 to 500"]
    assert skills.run("share", None, {"of": "100"}).warnings == []
    for value, words in (("101", "impossible share_percent"), ("nan", "impossible"), ("x", r"failed \(ValueError")):
        with pytest.raises(UsageError, match=words):
            skills.run("share", None, {"of": value})


def test_equal_calls_at_once_are_computed_once(folder):
    ran, all_asked = [], threading.Barrier(4)

    @skill()
    def counted(case: SavedCase) -> Share:
        """Counts its runs."""
        ran.append(case.stored.mask("liver").mean())
        return Share(share_percent=100 * ran[-1])

    skills = Skills(Workspace(folder), [counted])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: (all_asked.wait(), skills.run("counted", FULL))[1], range(4)))
    assert (len(ran), sorted(result.reused for result in results)) == (1, [False, True, True, True])


def test_a_save_during_a_skill_never_mixes_two_versions(folder):
    @skill()
    def interrupted(case: SavedCase) -> Share:
        """A save comes between its reading of the record and of the mask."""
        recorded = case.record["measurements"]["tumor_ml"]
        if len(case.record["lesions"]) == 2:
            delete_second_lesion(folder)
        return Share(share_percent=round(100 * case.stored.mask("tumor").sum() * VOXEL_ML / recorded))

    result = Skills(Workspace(folder), [interrupted]).run("interrupted", FULL)
    assert (result.mask_version, result.data) == (1, {"share_percent": 100})
