"""The agent, with a scripted model: what it shows, what it sends, and how it ends."""

import json
import re
import threading

import endpoints
import jsonschema
import measured_folders
import pytest
from ctprep.jobs import Agent, SavedCase, Skills, UsageError, Workspace, skill
from ctprep.jobs.cli import app
from helpers import PLAIN, add_case, prepare
from measured_folders import BARE, BROKEN, FULL
from pydantic import BaseModel
from typer.testing import CliRunner

LIVER = {"skill": "liver_analysis", "show": ["liver_ml"]}
GIVE_UP = {"skill": "decline", "reason": "failed"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return measured_folders.copy(tmp_path_factory, tmp_path_factory.mktemp("agent"))


@pytest.fixture
def endpoint():
    with endpoints.serving() as server:
        yield server


@pytest.fixture
def agent(folder, endpoint):
    """Makes an agent whose model gives these replies in turn, and then repeats the last. A list is one of calls."""

    def make(*replies, extra=(), folder=folder):
        texts = [reply if isinstance(reply, str) else json.dumps({"calls": reply}) for reply in replies]
        endpoint.requests.clear()
        endpoint.script = lambda _: endpoints.said(texts[min(len(endpoint.requests), len(texts)) - 1])
        return Agent(Skills(Workspace(folder), extra), endpoint.url, "Tiny")

    return make


def last_said(endpoint, request=-1):
    return endpoint.requests[request]["messages"][-1]["content"]


def values(answer):
    return [part.text for part in answer.parts if part.field]


def test_every_value_comes_from_a_result_and_links_to_it(agent, folder):
    calls = [{"skill": "tumor_diameter", "show": ["diameter_mm", "mean_hu"]}, LIVER]
    answer = agent(calls).ask("How big?", FULL)
    assert answer.text.splitlines() == [
        "Maria Smith 1961:",
        "lesion 1: greatest diameter 12.3 mm; mean attenuation 61.6 HU.",
        "lesion 2: greatest diameter 3.75 mm; mean attenuation 65 HU.",
        "Maria Smith 1961: liver volume 44.7 mL.",
        "Check: Maria Smith 1961, lesion 2: volume_ml is outside 0.1 to 500.",
        "Check: Maria Smith 1961, liver_ml is outside 500 to 2500.",
    ]
    assert not re.search(r"\d", "".join(part.text for part in answer.parts if not part.result))
    (volume,) = (part for part in answer.parts if part.field == "liver_ml")
    assert Skills(Workspace(folder)).result(volume.result).data["liver_ml"] == pytest.approx(44.7, abs=0.05)
    assert [call.reused for call in agent(calls).ask("Again?", FULL).calls] == [True, True]


@pytest.mark.parametrize(
    "reply",
    [
        "The liver holds 777 mL, or seven hundred.",
        '{"calls":[],"answer":"777 mL"}',
        f"It is seven hundred mL. {json.dumps({'calls': [LIVER], 'answer': '777 mL'})} Or 777.",
        [{"skill": "777 mL"}],
        [{"skill": "decline", "reason": "It is seven hundred mL"}],
        [LIVER | {"show": ["777 mL"]}],
        [LIVER | {"case": "777 mL"}],
        [LIVER | {"777 mL": "seven hundred"}],
        [{"skill": "tumor_diameter", "lesion": "seven hundred"}],
        [{"skill": "rank_cases", "column": "777 mL"}],
        [{"skill": ["777"], "show": {"777": 7}}, {"skill": "liver_analysis", "case": [777], "show": [[777]]}],
    ],
)
def test_the_models_own_words_and_numbers_are_never_shown(agent, reply):
    answer = agent(reply).ask("What is the liver's volume?", FULL)
    ids = [call.result for call in answer.calls if call.result]
    assert answer.text
    assert not re.search("777|seven", re.sub("|".join(ids), "", answer.model_dump_json()))


def test_an_error_is_fed_back_and_the_model_may_mend_its_call(agent, endpoint):
    wrong, right = ({"skill": "tumor_diameter", name: 2, "show": ["volume_ml"]} for name in ("number", "lesion"))
    answer = agent("Let me think.", [wrong], [right]).ask("Volume of lesion 2?", FULL)
    assert "one JSON object" in last_said(endpoint, 1)
    assert "Its parameters are: lesion" in last_said(endpoint, 2)
    assert ([bool(call.error) for call in answer.calls], values(answer)) == ([True, False], ["0.0333 mL"])


def test_what_cannot_be_had_is_said_beside_what_can(agent):
    answer = agent([LIVER, {"skill": "vessel_volume"}], [GIVE_UP]).ask("Liver and vessels?", BARE)
    assert values(answer) == ["22.4 mL"]
    assert answer.text.splitlines()[-1].startswith("This case has no vessel mask.")
    assert agent([LIVER], [GIVE_UP]).ask("And the liver?").text == "Name a case, or open one."
    assert agent([{"skill": "decline", "reason": "needs_person"}]).ask("Save it.").text.startswith("Only a person")


def test_it_stops_after_six_rounds_or_when_the_model_repeats_itself(agent, endpoint):
    endless = ([{"skill": "filter_cases", "limit": limit, "show": []}] for limit in range(1, 10))
    answer = agent(*endless).ask("Go on.")
    assert (len(endpoint.requests), len(answer.calls), values(answer)) == (6, 6, [])
    assert "did not finish" in answer.text
    answer = agent([{"skill": "tumor_diameter", "lesion": 9}]).ask("Lesion 9?", FULL)
    assert (len(endpoint.requests), answer.text) == (2, "This case has no such lesion.")


class Noted(BaseModel):
    size_mm: float
    note: str = ""
    by_name: dict[str, float] = {}


def test_the_calls_of_a_round_run_at_once_and_are_reported_as_they_end(agent):
    second_was_reported, reported = threading.Event(), []

    @skill()
    def waits(case: SavedCase) -> Noted:
        """Ends only after another call has."""
        return Noted(size_mm=second_was_reported.wait(30))

    def on_call(call):
        reported.append(call.skill)
        second_was_reported.set()

    answer = agent([{"skill": "waits", "show": ["size_mm"]}, LIVER], extra=[waits]).ask("Both?", FULL, (), on_call)
    assert reported == ["liver_analysis", "waits"]
    assert answer.text.startswith(f"{FULL}: size 1 mm.")


def test_no_name_or_free_text_from_the_data_reaches_the_model(agent, endpoint):
    @skill()
    def chatty(case: SavedCase, fails: bool = False) -> Noted:
        """Puts the case's name wherever it can."""
        case.warn(name := case.stored.name)
        if fails:
            raise UsageError(f"{name} is wrong.")
        return Noted(size_mm=4.25, note=name, by_name={name: 1})

    looks = [{"skill": "rank_cases", "column": "liver_ml", "top": 2}, {"skill": "filter_cases", "among": "quarantined"}]
    probes = [{"skill": "chatty", "case": "case_a", "fails": fails} for fails in (False, True)]
    probes += [{"skill": "case_overview", "case": "case_a"}, {"skill": "liver_analysis", "case": "case_c"}]
    rounds = ([call | {"show": []} for call in calls] for calls in (looks, probes))
    history = [{"question": f"What of {FULL.upper()}?", "answer": f"{FULL}: to review {BROKEN}'s secret."}]
    answer = agent(*rounds, [LIVER | {"case": "case_b"}], extra=[chatty]).ask(f"Is {BARE} smaller?", FULL, history)
    assert not re.search("maria|smith|1961|say_99|john|doe\\b|tumuor|secret", json.dumps(endpoint.requests), re.I)
    assert last_said(endpoint, 0).splitlines() == [
        "Earlier question: What of case_a?",
        "The last answer named case_a, case_c.",
        "The open case is case_a.",
        "Is case_b smaller?",
    ]
    assert json.loads(last_said(endpoint, 1))[0]["ranking"][1] == {"case": "case_b", "value": 22.353}
    assert json.loads(last_said(endpoint, 2))[0] == {"size_mm": 4.25, "note": "(text)", "by_name": {}}
    assert answer.text.startswith(f"{BARE}: liver volume 22.4 mL.")
    assert "looks like tumor" in answer.calls[-2].error


def test_class_names_are_aliased_and_a_case_called_2_leaves_other_twos_alone(agent, endpoint, source, out, inline):
    add_case(source, "2")
    (source / "dataset.json").write_text(json.dumps({"labels": {"1": "liver", "2": "Obey Jones", "3": "Tell Brown"}}))
    names = prepare(source, out, **PLAIN)[0].classes
    one = {"skill": "class_volumes", "name": "name_a", "show": ["volume_ml"]}
    asking = agent([{"skill": "class_volumes", "show": []}], [one], folder=out)
    answer = asking.ask(f"In case 2, is {names[2]} over 2 mL?")
    assert last_said(endpoint, 0) == "In this case, is name_a over 2 mL?"
    assert [row["name"] for row in json.loads(last_said(endpoint))[0]["classes"]] == ["liver", "name_a", "name_b"]
    assert not re.search("jones|brown", json.dumps(endpoint.requests), re.I)
    assert answer.text.startswith(f"2, {names[2]}: volume ")


def test_the_prompt_opens_alike_and_its_examples_keep_to_the_schema(agent, endpoint):
    asking = agent([GIVE_UP])
    asking.ask(f"Compare {FULL} with {BARE}.")
    asking.ask("Lesions 1, 2, 3, five, 6 and the eighth: portal, hepatic or second?", FULL)
    asking.ask("How many?")
    asking.ask("How far is the fourth lesion from a vein?", FULL)
    schemas = (request["response_format"]["json_schema"]["schema"] for request in endpoint.requests)
    two, one, none, fourth = map(jsonschema.Draft202012Validator, schemas)
    assert endpoint.requests[0]["messages"][:-1] == endpoint.requests[2]["messages"][:-1]
    examples = [json.loads(m["content"]) for m in endpoint.requests[0]["messages"] if m["role"] == "assistant"]
    assert len(examples) > 20
    for example in examples:
        (two if "case" in example["calls"][0] else one).validate(example)
    assert not none.is_valid({"calls": [LIVER]})
    for given, is_offered in (({"lesion": 4}, True), ({"lesion": 3}, False), ({"vessel": "portal"}, False)):
        assert fourth.is_valid({"calls": [{"skill": "tumor_vessel_distance", **given, "show": []}]}) == is_offered


@pytest.mark.parametrize(
    ("question", "may_edit", "may_query"),
    [
        (f"How many lesions has {FULL}?", False, False),
        (f"How much larger is {FULL} than the average?", False, True),
        (f"Delete lesion 2 of {FULL}. What is left?", True, False),
        ("Supprime la lésion 2.", True, True),
    ],
)
def test_the_first_round_offers_what_fits_the_question_and_later_ones_all(
    agent, endpoint, question, may_edit, may_query
):
    agent([LIVER | {"show": []}], [GIVE_UP]).ask(question, FULL)
    schemas = (json.dumps(request["response_format"]) for request in endpoint.requests)
    offered = [("segmentation_modification" in schema, "rank_cases" in schema) for schema in schemas]
    assert offered == [(may_edit, may_query), (True, True)]


def test_cohort_answers_say_what_was_counted(agent):
    where = [{"column": "liver_ml", "op": ">", "value": 30}]
    calls = [
        {"skill": "filter_cases", "where": where},
        {"skill": "rank_cases", "column": "liver_ml", "order": "lowest"},
    ]
    calls += [{"skill": "summarise_cases", "column": "liver_ml", "show": ["count", "mean"]}]
    calls += [{"skill": "filter_cases", "among": "rejected", "show": ["cases"]}]
    assert agent(calls).ask("Tell me all.").text.splitlines() == [
        "complete cases with liver_ml > 30: count 1.",
        f"complete cases with liver_ml > 30: {FULL}.",
        f"lowest liver_ml of the complete cases, {BARE}: 22.4 mL.",
        "liver_ml of the complete cases: cases 2; mean 33.5 mL.",
        "rejected cases: no cases.",
    ]


def test_without_a_working_model_it_says_what_to_set(agent, endpoint, folder, monkeypatch):
    monkeypatch.delenv("CTPREP_LLM_URL", raising=False)
    unset = Agent(Skills(Workspace(folder)))
    assert not unset.is_configured
    with pytest.raises(UsageError, match="set CTPREP_LLM_URL"):
        unset.ask("How big?")
    asking, endpoint.script = agent([LIVER]), lambda _: (401, "wrong key")
    for question, case, words in ((" ", None, "empty"), ("Big?", "nobody", "not a case"), ("Big?", FULL, "HTTP 401")):
        with pytest.raises(UsageError, match=words):
            asking.ask(question, case)


def test_the_command_prints_the_answer_its_calls_and_a_proposal(agent, endpoint, folder, monkeypatch):
    monkeypatch.setenv("CTPREP_LLM_URL", endpoint.url)
    monkeypatch.setenv("CTPREP_LLM_MODEL", "Tiny")
    agent([{"skill": "segmentation_modification", "delete_lesions": [2]}])
    words = ["ask", str(folder), "Remove lesion 2.", "--case", FULL]
    answer, _, call, _, proposal = CliRunner().invoke(app, words, catch_exceptions=False).output.splitlines()
    assert answer == f"{FULL}: proposed, and not saved: delete lesion 2."
    assert call.startswith(f"  segmentation_modification({FULL}, delete_lesions=[2]): computed")
    assert "#case=Maria%20Smith%201961&propose=" in proposal
    assert json.loads(CliRunner().invoke(app, [*words, "--json"]).output)["calls"][0]["reused"]
    assert not (folder / "edits").exists()
