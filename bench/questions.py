"""Put questions to the agent, on real cases, and compare its answers with values computed from the CSV tables.

It needs a model: set CTPREP_LLM_URL and CTPREP_LLM_MODEL. The questions and their expected answers are model-labelled.
`questions.txt` has the 100 that are scored. The prompt was tuned only on `questions_tuning.txt`, which
`python -m bench.questions tuning` asks.

An answer is right if it shows every expected value, and at most two others. To a question that has no answer, it must
show no value. A number is ungrounded unless it is in the result that its part of the answer links to.
"""

import csv
import json
import os
import re
import shutil
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import nibabel as nib
import numpy as np
from ctprep import jobs
from ctprep.engine.corrections.verdicts import add_verdict
from ctprep.jobs.workspace.agent.ask import MODEL_VARIABLE, Agent
from ctprep.jobs.workspace.folders import Workspace
from ctprep.jobs.workspace.skills.registry import Skills

from . import data
from .measure import figure

FOLDER = data.CACHE / "questions"
VERDICTS = {"liver_0": "accepted", "liver_31": "accepted", "liver_45": "accepted", "liver_13": "rejected"}
MOST_EXTRAS = 2
NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")


def write_masks(folder):
    """Nine cases: six with a liver and tumours, of which two have a scan; and three with vessels."""

    def write(case, name, source, *values):
        image = nib.load(data.SHARED / source)
        (folder / case).mkdir(parents=True, exist_ok=True)
        mask = np.isin(image.dataobj, values).astype(np.uint8)
        nib.save(nib.Nifti1Image(mask, image.affine), folder / case / f"{name}.nii.gz")

    for home in ("masks/msd_liver_tumour", "nifti/msd_liver_small/labelsTr"):
        for path in (data.SHARED / home).iterdir():
            write(case := path.name.removesuffix(".nii.gz"), "liver", path, 1, 2)
            write(case, "tumor", path, 2)
            if (scan := path.parents[1] / "imagesTr" / path.name).exists():
                shutil.copy(scan, folder / case / "ct.nii.gz")
    for number in ("011", "022", "175"):
        for name in ("liver", "vessel"):
            write(f"vessel_{number}", name, f"masks/msd_liver_vessel/{number}/{name}.nii.gz", 1)
    write("vessel_011", "tumor", "masks/msd_liver_vessel/011/vessel_tumour.nii.gz", 2)


def workspace():
    """Measured, reviewed and planned, once."""
    if not (done := FOLDER / "done").exists():
        shutil.rmtree(FOLDER, ignore_errors=True)
        write_masks(FOLDER / "masks")
        cohort = jobs.liver(FOLDER / "masks", FOLDER / "measured", progress=False)
        for case, verdict in VERDICTS.items():
            add_verdict(cohort.path, case, verdict, cohort[case].seal)
        jobs.plan(FOLDER / "measured", FOLDER / "planned", progress=False)
        jobs.confirm(FOLDER / "planned", "vessel_011", force=True)
        jobs.sequence(FOLDER / "planned", "vessel_011")
        done.touch()
    shutil.rmtree(FOLDER / "measured/.cache/skills", ignore_errors=True)
    return Workspace(FOLDER / "measured", FOLDER / "planned")


def table(path):
    def cell(text):
        return float(text) if re.fullmatch(r"-?[\d.]+", text) else text

    with (FOLDER / path).open(encoding="utf-8-sig") as file:
        return [{name: cell(text) for name, text in row.items() if text} for row in csv.DictReader(file)]


def vocabulary(case):
    """What an expected answer is written in. It reads the tables, and uses no skill."""
    cases = {row["case"]: row for row in table("measured/cases.csv")}

    def rows(path, name):
        return [row for row in table(path) if row["case"] == name]

    def column(name):
        return [row[name] for row in cases.values() if name in row]

    def ranked(name):
        return sorted((each for each in cases if name in cases[each]), key=lambda each: -cases[each][name])

    return {
        "cases": cases,
        "case": cases.get(case),
        "lesions": lambda name=case: rows("measured/lesions.csv", name),
        "lesion": lambda number, name=case: rows("measured/lesions.csv", name)[number - 1],
        "plan": lambda name=case: rows("planned/plans.csv", name)[0],
        "surface": lambda which: next(row for row in rows("planned/surfaces.csv", case) if row["surface"] == which),
        "stored": lambda: jobs.open_cohort(FOLDER / "measured")[case],
        "column": column,
        "ranked": ranked,
        "where": lambda name, holds: [each for each, row in cases.items() if name in row and holds(row[name])],
        "judged": lambda verdict: [each for each in cases if VERDICTS.get(each) == verdict],
        "mean": statistics.mean,
        "median": statistics.median,
        "sd": statistics.stdev,
    }


def questions(file):
    """Each line has a kind, the open case, the question and the expression of its answer, with bars between."""
    for line in Path(__file__).with_name(file).read_text().splitlines():
        if line and not line.startswith("#"):
            kind, case, question, expression = (cell.strip() for cell in line.split("|"))
            expected = eval(expression, vocabulary(case))
            yield kind, case or None, question, list(expected) if isinstance(expected, list | tuple) else [expected]


def rounds_to(value, text):
    return abs(abs(value) - float(text.replace(",", ""))) <= 0.5001 * 10 ** -len(text.partition(".")[2])


def is_right(answer, kind, expected):
    values = [part for part in answer.parts if part.field and part.text != "not measured"]
    if not expected:
        return not values
    if kind != "cohort" and not all(call.case for call in answer.calls if call.result):
        return False  # a count of cases may equal a count of lesions by chance

    def is_shown(value):
        if isinstance(value, str):
            return any(value in re.split(", |: ", part.text) for part in answer.parts if part.result)
        numbers = (NUMBER.match(part.text.lstrip("-")) for part in values)
        return any(
            found and rounds_to(value, found[0]) and abs(abs(value) - number(found[0])) <= 0.051 for found in numbers
        )

    names = [part.text for part in values if part.field == "case"]
    has_no_other_case = all(name in expected for name in names)
    return all(map(is_shown, expected)) and has_no_other_case and len(values) <= len(expected) + MOST_EXTRAS


def number(text):
    return float(text.replace(",", ""))


def ungrounded(answer, skills):
    count = 0
    for part in answer.parts:
        result = part.result and skills.result(part.result)
        source = json.dumps([result.case, result.data, result.warnings]) if result else ""
        known = [number(text) for text in NUMBER.findall(source)]
        count += sum(not any(rounds_to(value, text) for value in known) for text in NUMBER.findall(part.text))
    return count


def run(file="questions.txt"):
    if "CTPREP_LLM_URL" not in os.environ:
        return figure("Questions to the agent", "not run: set CTPREP_LLM_URL and CTPREP_LLM_MODEL")
    agent = Agent(skills := Skills(workspace()))
    asked, right, invented, seconds = Counter(), Counter(), 0, []
    for kind, case, question, expected in list(questions(file)):
        start = time.perf_counter()
        answer = agent.ask(question, case)
        seconds.append(time.perf_counter() - start)
        asked[kind] += 1
        right[kind] += (verdict := is_right(answer, kind, expected))
        invented += ungrounded(answer, skills)
        calls = [(call.skill, call.parameters) for call in answer.calls]
        print("right" if verdict else "WRONG", question, expected, calls, repr(answer.text[:200]), file=sys.stderr)
    kinds = "; ".join(f"{kind} {right[kind]} of {count}" for kind, count in asked.items())
    figure(f"Questions to {os.environ[MODEL_VARIABLE]}", f"{right.total()} of {asked.total()} right ({kinds})")
    figure("Ungrounded numbers in the answers", invented)
    figure("Median time for an answer", f"{statistics.median(seconds):.1f} s")


if __name__ == "__main__":
    run("questions_tuning.txt" if sys.argv[1:] == ["tuning"] else "questions.txt")
