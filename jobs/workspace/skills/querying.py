"""Skills that filter, rank and summarise the cohort. They read only the cases' rows, and open no case."""

import heapq
import math
import operator
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from ....engine.corrections.applying import VERSION_COLUMN
from ....engine.outcome import Outcome
from .declaring import key, measure, skill
from .errors import BadCall
from .measuring import MOST_LINKS
from .subjects import SavedCohort

_COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le, "=": operator.eq}

Column = Annotated[str, Field(description="A column of cases.csv.", json_schema_extra={"column": True})]
Among = Annotated[
    Literal["complete", "accepted", "rejected", "undecided", "flagged", "quarantined", "failed"],
    Field(description="Which cases: by their state, by a reviewer's verdict, or those flagged for review."),
]


class Condition(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    column: Column
    op: Literal[">", ">=", "<", "<=", "="]
    value: float


Where = Annotated[tuple[Condition, ...], Field(max_length=4, description="Conditions that must all hold.")]


def is_number(cell: object) -> bool:
    return type(cell) in (int, float) and math.isfinite(cell)  # type: ignore


def _with_column(cohort: SavedCohort, cases: list[Outcome], column: str) -> list[Outcome]:
    if column not in cohort.columns:
        raise BadCall(f"No case has a number in {column[:80]!r}. Choose from {', '.join(cohort.columns) or 'none'}.")
    kept = [case for case in cases if is_number(case.columns.get(column))]
    if len(kept) < len(cases):
        cohort.warn(f"{len(cases) - len(kept):,} of {len(cases):,} cases have no {column}, and are left out")
    return kept


def _select(cohort: SavedCohort, among: str, where: Sequence[Condition], *columns: str) -> tuple[list[Outcome], str]:
    """The cases that meet the conditions and have the columns, and words that say which those are."""
    verdicts, cases = cohort.verdicts, [case for case in cohort.outcomes if case.is_complete]
    if among in ("quarantined", "failed"):
        cases = [case for case in cohort.outcomes if case.latest.startswith(among)]
    elif among == "flagged":
        cases = [case for case in cases if case.findings]
    elif among != "complete":
        cases = [case for case in cases if verdicts.get(case.case, "undecided") == among]
    for column in dict.fromkeys([*(condition.column for condition in where), *columns]):
        cases = _with_column(cohort, cases, column)
    for condition in where:
        holds, column, value = _COMPARISONS[condition.op], condition.column, condition.value
        cases = [case for case in cases if holds(case.columns[column], value)]
    if among != "rejected" and (rejected := sum(verdicts.get(case.case) == "rejected" for case in cases)):
        cohort.warn(f"a reviewer has rejected {rejected:,} of these cases")
    conditions = " and ".join(f"{each.column} {each.op} {each.value:.12g}" for each in where)
    return cases, f"{among} cases{' with ' * bool(where)}{conditions}"


class Named(BaseModel):
    case: str = key()
    mask_version: int = Field(json_schema_extra={"hidden": True})


def _named(cohort: SavedCohort, cases: list[Outcome]) -> list[dict]:
    for case in cases[:MOST_LINKS]:
        cohort.link(case.case, case=case.case)
    return [{"case": case.case, "mask_version": case.columns.get(VERSION_COLUMN, 0)} for case in cases]


class Matches(BaseModel):
    selection: str = key()
    count: int = Field(title="count", ge=0)
    cases: list[Named] = Field(title="cases")


@skill(
    examples={
        "How many cases are there?": {"show": ["count"]},
        "Which cases have more than 3 lesions?": {
            "where": [{"column": "lesions", "op": ">", "value": 3}],
            "show": ["cases"],
        },
        "How many cases have a liver under 900 mL?": {
            "where": [{"column": "liver_ml", "op": "<", "value": 900}],
            "show": ["count"],
        },
        "Show the cases whose tumour volume is 50 mL or more.": {
            "where": [{"column": "tumor_ml", "op": ">=", "value": 50}],
            "show": ["cases"],
        },
        "List the rejected cases.": {"among": "rejected", "show": ["cases"]},
    }
)
def filter_cases(
    cohort: SavedCohort,
    where: Where = (),
    among: Among = "complete",
    limit: Annotated[int, Field(ge=1, le=1000, description="The most cases to list. All are counted.")] = 100,
) -> Matches:
    """Count and list the cases that meet conditions."""
    cases, words = _select(cohort, among, where)
    cohort.warn(f"only the first {limit:,} of {len(cases):,} cases are listed" * (len(cases) > limit))
    return Matches(selection=words, count=len(cases), cases=[Named(**row) for row in _named(cohort, cases[:limit])])


class Ranked(Named):
    value: float = Field(title="")


class Ranking(BaseModel):
    selection: str = key()
    column: str = Field(json_schema_extra={"hidden": True, "gives_unit": True})
    ranking: list[Ranked] = Field(title="cases")


@skill(
    examples={
        "Which case has the biggest liver?": {"column": "liver_ml", "order": "highest", "show": ["ranking"]},
        "Find the case with the fewest lesions.": {"column": "lesions", "order": "lowest", "show": ["ranking"]},
        "The 3 cases with the least tumour": {"column": "tumor_ml", "order": "lowest", "top": 3, "show": ["ranking"]},
    }
)
def rank_cases(
    cohort: SavedCohort,
    column: Column,
    order: Literal["highest", "lowest"] = "highest",
    top: Annotated[int, Field(ge=1, le=1000, description="How many cases.")] = 1,
    where: Where = (),
    among: Among = "complete",
) -> Ranking:
    """Find the cases with the highest or lowest values of a column."""
    cases, words = _select(cohort, among, where, column)
    first = (heapq.nlargest if order == "highest" else heapq.nsmallest)(top + 1, cases, lambda c: c.columns[column])
    values = [case.columns[column] for case in first]
    cohort.warn("further cases have the same value as the last" * (len(values) > top and values[-1] == values[-2]))
    rows = [Ranked(**row, value=value) for row, value in zip(_named(cohort, first[:top]), values, strict=False)]
    return Ranking(selection=f"{order} {column} of the {words}", column=column, ranking=rows)


class Summary(BaseModel):
    selection: str = key()
    column: str = Field(json_schema_extra={"hidden": True, "gives_unit": True})
    count: int = Field(title="cases", ge=0)
    mean: float | None = measure("mean")
    median: float | None = measure("median")
    sd: float | None = measure("sample standard deviation", ge=0)
    min: float | None = measure("least")
    max: float | None = measure("greatest")
    sum: float | None = measure("sum")


@skill(
    examples={
        "What is the average liver volume?": {"column": "liver_ml", "show": ["mean"]},
        "How many lesions do all cases have together?": {"column": "lesions", "show": ["sum"]},
    }
)
def summarise_cases(cohort: SavedCohort, column: Column, where: Where = (), among: Among = "complete") -> Summary:
    """Statistics of a column over the cohort."""
    cases, words = _select(cohort, among, where, column)
    values = np.array([case.columns[column] for case in cases], float)
    statistics = {"mean": np.mean, "median": np.median, "min": np.min, "max": np.max, "sum": np.sum} if cases else {}
    found = {name: round(float(of(values)), 6) for name, of in statistics.items()}
    found |= {"sd": round(float(values.std(ddof=1)), 6)} if len(cases) > 1 else {}
    return Summary(selection=f"{column} of the {words}", column=column, count=len(cases), **found)
