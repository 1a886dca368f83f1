"""The state machine that takes any kind of job through one case."""

import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

from pydantic import BaseModel

from ..storage.cases import Case
from ..storage.errors import CaseError, Category
from ..storage.files import Digests, Fingerprint, digest_json, stamp
from ..storage.store import Store
from .guard import AUDIT_FIELDS, Catalog, Choice, guard
from .policies import POLICIES, Policy, View
from .records import link, unlink, versions
from .workspace import Workspace

State = Literal["complete_agent", "complete_fallback", "quarantined", "failed_system", "pending"]
Result = TypeVar("Result")
Inputs = TypeVar("Inputs")
Plan = TypeVar("Plan", bound=BaseModel)

REPLANNED: set[Category] = {"conversion_failure", "quality_control", "modality_mismatch", "out_of_candidate"}
LEFT_TO_EXPERT: set[Category] = {*REPLANNED, "missing_metadata", "excluded_candidate", "malformed_choice"}


@dataclass(frozen=True)
class Recovery:
    """Which steps may follow a failure. Each is taken at most once, and none widens the catalog."""

    correct: bool = True
    replan: bool = True
    fallback: bool = True


@dataclass(frozen=True)
class Inspection:
    profile: dict[str, Any]
    """The facts, for the record."""
    view: View
    """The part of them that a policy may see."""
    catalog: Catalog
    notes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each option: what to tell the user if it is chosen."""
    columns: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For each option: what it adds to the case's row of cases.csv."""


@dataclass(frozen=True)
class Execution:
    record: dict[str, Any]
    columns: dict[str, Any]
    """For this case's row of cases.csv."""
    notes: tuple[str, ...]
    digests: Digests
    """Of the files written."""


class Kind(Protocol[Inputs, Plan]):
    """What a kind of job supplies. Any step may raise `CaseError`."""

    @property
    def identity(self) -> Any:
        """As JSON, every setting that affects a result. A change recomputes each case."""
        ...

    def inspect(self, case: Case) -> Inspection: ...

    def files(self, case: Case, choice: Choice) -> list[Path]: ...

    def load(self, case: Case, choice: Choice, digests: Digests) -> Inputs:
        """Read the chosen input and check its quality."""
        ...

    def resolve(self, inputs: Inputs) -> Plan: ...

    def execute(self, plan: Plan, inputs: Inputs, store: Store) -> Execution: ...

    def verify(self, plan: Plan, inputs: Inputs, execution: Execution, store: Store) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Outcome:
    case: str
    state: State
    reason: str = ""
    remedy: str = ""
    split: str = "train"
    notes: list[str] = field(default_factory=list)
    columns: dict[str, Any] = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)
    """State changes, policy calls and seconds for each stage."""
    resumed: bool = False

    @property
    def is_complete(self) -> bool:
        return self.state.startswith("complete")


@dataclass
class Trail:
    """What has happened to one case so far."""

    transitions: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    tried: list[Choice] = field(default_factory=list)
    failures: list[CaseError] = field(default_factory=list)
    audit: dict[str, str] = field(default_factory=dict)
    fell_back: bool = False

    @property
    def state(self) -> State:
        return "complete_fallback" if self.fell_back else "complete_agent"

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.transitions.append(name)
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] = round(self.seconds.get(name, 0) + time.perf_counter() - start, 4)

    def record(self, state: State) -> dict[str, Any]:
        calls = self.transitions.count("policy")
        return {"transitions": [*self.transitions, state], "policy_calls": calls, "seconds": self.seconds}


def settle(
    inspection: Inspection,
    policy: Policy,
    recovery: Recovery,
    trail: Trail,
    attempt: Callable[[Choice], Result],
) -> Result:
    """Ask the policy, guard its answer and attempt it, recovering from failure as far as allowed."""
    catalog, feedback = inspection.catalog, None
    steps = {step for step, allowed in asdict(recovery).items() if allowed}
    while catalog.is_open:
        choice = None
        try:
            with trail.stage("fallback" if trail.fell_back else "policy"):
                answer = policy.choose(inspection.view, catalog.choices, feedback)
            with trail.stage("guard"):
                choice = guard(catalog, answer)
            assert isinstance(answer, Mapping)
            trail.audit = {key: str(answer[key])[:1000] for key in AUDIT_FIELDS if key in answer}
            trail.tried.append(choice)
            return attempt(choice)
        except CaseError as failure:
            trail.failures.append(failure.with_traceback(None))  # a traceback would hold on to the voxels
            catalog, feedback = catalog.without(choice, failure) if choice else catalog, failure.category
        if feedback == "malformed_choice" and "correct" in steps:
            steps.remove("correct")
        elif feedback in REPLANNED and "replan" in steps:
            steps.remove("replan")
        elif feedback in LEFT_TO_EXPERT and "fallback" in steps:
            policy, trail.fell_back, steps = POLICIES["expert"], True, set()
        else:
            break
    raise _together([*trail.failures, *inspection.catalog.excluded.values()])


def _together(failures: list[CaseError]) -> CaseError:
    """The first failure, followed by the causes of the others."""
    first, *others = {failure.reason: failure for failure in failures}.values()
    causes = [first.cause, *(other.reason for other in others[:4])]
    causes += [f"and {len(others) - 4} more"] if len(others) > 4 else []
    return CaseError(first.subject, "; ".join(causes), first.remedy, first.category)


@dataclass(frozen=True)
class Flow:
    kind: Kind[Any, Any]
    policy: Policy
    recovery: Recovery = Recovery()

    def run(self, workspace: Workspace, case: Case) -> Outcome:
        """Take a case to a final state. Unless it is complete, nothing has been stored."""
        return self.resume(workspace, case, rehash=True) or self._contain(
            case, lambda trail, inspection, choice: self._produce(workspace, case, trail, inspection, choice)
        )

    def survey(self, measure: Callable[[Any], dict[str, Any]], case: Case) -> Outcome:
        """Choose and load a case as `run` would, store nothing, and return `measure` of it as the columns."""

        def attempt(trail: Trail, inspection: Inspection, choice: Choice) -> Outcome:
            return Outcome(case.name, trail.state, columns=measure(self.kind.load(case, choice, {})))

        return self._contain(case, attempt)

    def resume(self, workspace: Workspace, case: Case, rehash: bool = False) -> Outcome | None:
        """The outcome of a stored case, if it is intact and its settings and input are still the same.

        Without `rehash` no file is read to find out, and one that was touched counts as changed.
        """
        store = workspace.store(case.name)
        try:
            records = unlink(store.records)
            if case.problem or records["decision"]["key"] != self._key(case, self.kind.inspect(case)):
                return None
            sources = self._files(case, records["decision"]["tried"])
            for name, files in (("input", sources), ("output", store.files)):
                known = Fingerprint(**records["execution"][name])
                if not (known.matches(files) if rehash else known.is_untouched(files)):
                    return None
            return Outcome(**records["run"], resumed=True)
        except (OSError, ValueError, LookupError, TypeError, CaseError):
            return None

    def _key(self, case: Case, inspection: Inspection) -> str:
        settings = [versions()["ctprep"], self.kind.identity, self.policy.name, asdict(self.recovery)]
        return digest_json([settings, case.name, case.split, case.notes, inspection.profile])

    def _files(self, case: Case, tried: list[Choice]) -> list[Path]:
        return [file for choice in tried for file in self.kind.files(case, choice) if file.is_file()]

    def _contain(self, case: Case, attempt: Callable[[Trail, Inspection, Choice], Outcome]) -> Outcome:
        """Whatever goes wrong ends as this case's outcome, and stops no other case."""
        trail = Trail()
        try:
            if case.problem:
                raise case.problem
            with trail.stage("inspect"):
                inspection = self.kind.inspect(case)
            return settle(inspection, self.policy, self.recovery, trail, lambda c: attempt(trail, inspection, c))
        except CaseError as error:
            run = {**trail.record("quarantined"), "category": error.category}
            return Outcome(case.name, "quarantined", error.reason, error.remedy, case.split, run=run)
        except Exception as error:
            run = {**trail.record("failed_system"), "traceback": traceback.format_tb(error.__traceback__)}
            return failed(case, error, run)

    def _produce(
        self, workspace: Workspace, case: Case, trail: Trail, inspection: Inspection, choice: Choice
    ) -> Outcome:
        with trail.stage("load"):
            sources, digests = self._files(case, trail.tried), {}
            stamped = stamp(sources)
            inputs = self.kind.load(case, choice, digests)
        with trail.stage("resolve"):
            plan = self.kind.resolve(inputs)
        with workspace.staging(case.name) as store:
            with trail.stage("execute"):
                execution = self.kind.execute(plan, inputs, store)
            with trail.stage("verify"):
                verification = self.kind.verify(plan, inputs, execution, store)
            told = [note for option in choice.values() for note in inspection.notes.get(option, ())]
            notes = [*case.notes, *told, *(f"passed over {f}" for f in trail.failures), *execution.notes]
            columns = {k: v for option in choice.values() for k, v in inspection.columns.get(option, {}).items()}
            run = trail.record(trail.state)
            outcome = Outcome(case.name, trail.state, "", "", case.split, notes, columns | execution.columns, run)
            decision = {"key": self._key(case, inspection), "policy": self.policy.name, "tried": trail.tried}
            written = store.files
            fingerprints = {
                "input": asdict(Fingerprint.of(sources, stamped, digests)),
                "output": asdict(Fingerprint.of(written, stamp(written), execution.digests)),
            }
            payloads = {
                "profile": inspection.profile,
                "decision": {
                    **decision,
                    **trail.audit,
                    "choice": choice,
                    "plan": plan.model_dump(mode="json"),
                },
                "execution": {**fingerprints, **execution.record},
                "verification": verification,
                "run": {key: value for key, value in asdict(outcome).items() if key != "resumed"},
            }
            store.write_records(link(payloads))
        return outcome


def failed(case: Case, error: BaseException, run: dict[str, Any] | None = None) -> Outcome:
    """The outcome of a software or I/O failure. A path in the error is left out: it may name a patient."""
    remedy = "Run the same command again. If the failure repeats, report it with this case's entry in run.json."
    if isinstance(error, MemoryError):
        reason, remedy = (
            "out of memory",
            "Use fewer --workers or a coarser --spacing, and run the command again.",
        )
    elif isinstance(error, OSError) and error.strerror:
        reason, remedy = (
            f"I/O error: {error.strerror}",
            "Check the disk and its free space, and run the command again.",
        )
    else:
        reason = f"{type(error).__name__}: {error}"
    return Outcome(case.name, "failed_system", reason, remedy, case.split, run=run or {})
