"""The one registry of skills, which the page, the agent and the MCP server all use."""

import builtins
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from pydantic import BaseModel, ValidationError

from .... import __version__
from ....engine.outcome import Outcome
from ....engine.policy.plugins import load
from ....engine.records import BrokenRecords
from ....storage.errors import UsageError
from ....storage.files import digest_json
from ...results.cohort import Cohort
from ..folders import Workspace
from . import measuring, planning, querying, reviewing
from .declaring import Skill
from .errors import BadCall, Unavailable
from .prerequisites import PREREQUISITES
from .ranges import range_warnings
from .results import ResultCache, SkillResult
from .subjects import SavedCase, SavedCohort, Subject

ENTRY_POINTS = "ctprep.skills"
SKILLS_VARIABLE = "CTPREP_SKILLS"
_ATTEMPTS = 3


@dataclass(frozen=True)
class _Table:
    """The rows of one state of the cohort."""

    cohort: Cohort | None
    outcomes: list[Outcome]
    digest: str
    columns: list[str]

    @staticmethod
    def of(cohort: Cohort | None) -> "_Table":
        outcomes, columns = [] if cohort is None else cohort.outcomes, {}
        for outcome in outcomes:
            columns |= {k: None for k, cell in outcome.columns.items() if k not in columns and querying.is_number(cell)}
        return _Table(cohort, outcomes, digest_json([(o.case, o.latest, o.seal) for o in outcomes]), [*columns])


class Skills:
    """Lists and runs the [skills](skills.md) of a workspace, from any number of threads.

    Args:
        workspace: The opened folder.
        extra: Your own skills, besides those that are installed or named in `CTPREP_SKILLS`.
    """

    def __init__(self, workspace: Workspace, extra: Iterable[Skill] = ()) -> None:
        self.workspace = workspace
        """The opened folder."""
        self._skills: dict[str, Skill] = {}
        named = [entry.value for entry in entry_points(group=ENTRY_POINTS)]
        named += os.environ.get(SKILLS_VARIABLE, "").replace(",", " ").split()
        for source in (measuring, reviewing, planning, querying, *named, *extra):
            for skill in _skills_in(source):
                if self._skills.setdefault(skill.name, skill) is not skill:
                    raise UsageError(f"Two skills are called {skill.name}. Give yours another name.")
        self._cache, self._table = ResultCache(workspace.results_folder), _Table.of(None)
        self._lock, self._running = threading.Lock(), WeakValueDictionary[str, Any]()

    @property
    def offered(self) -> Sequence[Skill]:
        """The skills that suit the kind of results in the folder."""
        return [skill for skill in self._skills.values() if skill.suits(self.workspace.job)]

    @property
    def columns(self) -> Sequence[str]:
        """The columns of cases.csv that the cohort's skills can use."""
        return self._rows().columns

    def list(self) -> builtins.list[dict[str, Any]]:
        """Each skill's name, description, scope and prerequisites, with JSON schemas of its parameters and result."""
        return [
            {
                "name": skill.name,
                "description": skill.description,
                "scope": skill.scope,
                "parameters": with_columns(skill.parameter_schema, self.columns),
                "prerequisites": [PREREQUISITES[name].description for name in skill.prerequisites],
                "result": with_columns(skill.result_schema, ()),
            }
            for skill in self.offered
        ]

    def run(self, name: str, case: str | None = None, parameters: Mapping[str, Any] | None = None) -> SkillResult:
        """Run a skill on what is saved, or reuse its result. UsageError says why if it cannot be run.

        Args:
            name: The skill's name.
            case: The case's name. A skill that is about the cohort takes no notice of it.
            parameters: As the skill's schema describes them.
        """
        skill = self._find(name)
        given = _validated(skill, {} if parameters is None else parameters)
        if skill.scope == "cohort":
            table = self._rows()
            cohort = SavedCohort(table.outcomes, self.workspace.verdicts, table.columns)
            return self._obtain(skill, cohort, [table.digest, cohort.verdicts], given)
        if not case or not isinstance(case, str):
            raise BadCall(f"The skill {name} is about one case. Name the case.")
        for _ in range(_ATTEMPTS):
            try:
                saved = SavedCase(self.workspace, case)
                for needed in map(PREREQUISITES.__getitem__, skill.prerequisites):
                    if not needed.is_met(saved):
                        raise Unavailable(needed.refusal)
                return self._obtain(skill, saved, saved._content("plan" in skill.prerequisites), given)
            except _Replaced:
                continue
            except (OSError, BrokenRecords) as error:
                cause = getattr(error, "strerror", None) or error
                raise Unavailable("This case cannot be read. Run 'ctprep verify'.", f"Cause: {cause}.") from None
        raise Unavailable("This case is being saved. Try again.")

    def result(self, id: str) -> SkillResult:
        """An earlier result, as it was then: the masks may have been saved since.

        Args:
            id: The result's id.
        """
        if not (result := self._cache.get(id)):
            raise UsageError(f"No result has the id {id[:80]!r}. Run its skill again.")
        return result

    def _find(self, name: str) -> Skill:
        if not (skill := self._skills.get(name)):
            raise BadCall(f"No skill is called {name[:80]!r}. Choose from {', '.join(s.name for s in self.offered)}.")
        if not skill.suits(job := self.workspace.job):
            needs = " and ".join(PREREQUISITES[needed].description for needed in skill.prerequisites)
            raise BadCall(f"The skill {name} needs {needs}, which the results of '{job}' lack. Open another folder.")
        return skill

    def _rows(self) -> _Table:
        table, cohort = self._table, self.workspace.cohort
        if table.cohort is not cohort:
            self._table = table = _Table.of(cohort)
        return table

    def _obtain(self, skill: Skill, subject: Subject, content: Any, given: BaseModel) -> SkillResult:
        """Equal calls that come at once are computed once."""
        parameters = given.model_dump(mode="json")
        id = digest_json([__version__, skill.name, skill.version, content, parameters])
        with self._lock:
            running = self._running.setdefault(id, threading.Lock())
        with running:
            if known := self._cache.get(id):
                return known.model_copy(update={"reused": True})
            found = _call(skill, subject, given)
            for warning in range_warnings(skill.name, found.model_dump(), skill.result_schema):
                subject.warn(warning)
            data = found.model_dump(mode="json")
            result = SkillResult(id=id, skill=skill.name, parameters=parameters, data=data, **subject._extras())
            if isinstance(subject, SavedCase) and not subject._is_current():
                raise _Replaced
            self._cache.put(result)
            return result


class _Replaced(Exception):
    """A save replaced the case while a skill was reading it."""


def _skills_in(source: object) -> Iterator[Skill]:
    """A skill or a module of skills, given itself or by name."""
    found = load("skill", source) if isinstance(source, str) else source
    members = vars(found).values() if isinstance(found, ModuleType) else [found]
    if not (skills := [member for member in members if isinstance(member, Skill)]):
        raise UsageError(f"{source!r} is no skill, and holds none. Put @skill() above the function.")
    yield from skills


def _validated(skill: Skill, parameters: Mapping[str, Any]) -> BaseModel:
    try:
        return skill.parameters.model_validate(parameters)
    except ValidationError as error:
        known = ", ".join(skill.parameters.model_fields) or "none"
        raise BadCall(f"{skill.name} cannot take that: {_problems(error)}. Its parameters are: {known}.") from None


def _problems(error: ValidationError) -> str:
    return "; ".join(f"{str((e['loc'] or ['parameters'])[0])[:80]}: {e['msg']}" for e in error.errors()[:3])


def _call(skill: Skill, subject: Subject, given: BaseModel) -> BaseModel:
    try:
        return skill.result.model_validate(skill.function(subject, **dict(given)))
    except UsageError:
        raise
    except ValidationError as error:
        raise UsageError(f"The result of {skill.name} fails its checks ({_problems(error)}). Mend the skill.") from None
    except Exception as error:
        raise UsageError(f"The skill {skill.name} failed ({type(error).__name__}: {error}). Mend it.") from error


def with_columns(node: Any, columns: Sequence[str]) -> Any:
    """A copy of a schema, in which each parameter that takes a column lists them."""
    if isinstance(node, list):
        return [with_columns(item, columns) for item in node]
    if not isinstance(node, dict):
        return node
    choices = {"enum": [*columns]} if node.get("column") is True and columns else {}
    return {name: with_columns(value, columns) for name, value in node.items()} | choices
