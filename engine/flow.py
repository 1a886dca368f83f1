"""The state machine that takes any kind of job through one case."""

import json
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar, get_type_hints

from pydantic import BaseModel

from ..storage.cases import Case
from ..storage.errors import CaseError, Category
from ..storage.files import Digests, Fingerprint, digest_json, stamp
from ..storage.zarr.store import Store
from .hardware import SITE
from .policy.guard import AUDIT_FIELDS, Catalog, Choice, guard
from .policy.rules import POLICIES, Policy, View
from .records import link, seal_of, unlink, versions
from .results_folder import ResultsFolder
from .volumes.preview import preview

State = Literal["complete_agent", "complete_fallback", "quarantined", "failed_system", "pending"]
Result = TypeVar("Result")
Inputs = TypeVar("Inputs")
Plan = TypeVar("Plan", bound=BaseModel)

REPLANNED: set[Category] = {"conversion_failure", "quality_control", "modality_mismatch", "out_of_candidate"}
LEFT_TO_EXPERT: set[Category] = {
    *REPLANNED,
    "missing_metadata",
    "excluded_candidate",
    "malformed_choice",
    "policy_failure",
}


@dataclass(frozen=True)
class Recovery:
    """Which steps may follow a failure. Each is taken at most once, and none widens the catalog."""

    correct: bool = True
    replan: bool = True
    fallback: bool = True


CORRECT_ONLY = Recovery(replan=False, fallback=False)
"""For jobs that would give a wrong result on another series: other lesions, or a transform that was not meant."""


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
    signature: dict[str, Any] = field(default_factory=dict)
    """Results that a replay must reproduce, besides the series, the geometry and the classes."""
    focus: tuple[int, ...] | None = None
    """The voxel that the case's picture should go through."""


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

    def resolve(self, inputs: Inputs) -> Plan:
        """Its return annotation says how a frozen plan is read back."""
        ...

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
    seal: str = ""
    """The digest of a complete case's last record."""
    patient: str = ""
    """The name of the first case of the same patient, if there are several."""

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
    after_fallback: bool = False
    """Whether the expert rules, and not the policy, decided for the whole cohort."""

    def run(self, workspace: ResultsFolder, case: Case) -> Outcome:
        """Take a case to a final state. Unless it is complete, nothing has been stored."""
        return self.resume(workspace, case, rehash=True) or self._settle(case, partial(self._produce, workspace, case))

    def replay(self, original: ResultsFolder, workspace: ResultsFolder, case: Case) -> Outcome:
        """As `run`, from the choice and plan that `original` froze. No policy is asked, and nothing is recovered."""

        def attempt(trail: Trail, inspection: Inspection) -> Outcome:
            with trail.stage("guard"):
                frozen = unlink(original.store(case.name).records)
                trail.tried, trail.fell_back = frozen["decision"]["tried"], frozen["run"]["state"] != trail.state
                offered = [*inspection.catalog.excluded, *chain(*inspection.catalog.choices.values())]
                if any(option not in offered for choice in trail.tried for option in choice.values()):
                    raise _changed_input()
                if not Fingerprint(**frozen["execution"]["input"]).matches(self._files(case, trail.tried)):
                    raise _changed_input()
                choice = guard(inspection.catalog, frozen["decision"]["choice"])
            return self._produce(workspace, case, trail, inspection, choice, frozen)

        return self.resume(workspace, case, rehash=True) or self._contain(case, attempt)

    def foresee(self, case: Case) -> Outcome:
        """Choose as `run` would from the headers alone, and return the choice as the columns."""
        return self._settle(case, lambda trail, _, choice: Outcome(case.name, trail.state, columns=choice))

    def survey(self, measure: Callable[[Any], dict[str, Any]], case: Case) -> Outcome:
        """Choose and load a case as `run` would, store nothing, and return `measure` of it as the columns."""

        def attempt(trail: Trail, inspection: Inspection, choice: Choice) -> Outcome:
            return Outcome(case.name, trail.state, columns=measure(self.kind.load(case, choice, {})))

        return self._settle(case, attempt)

    def resume(self, workspace: ResultsFolder, case: Case, rehash: bool = False) -> Outcome | None:
        """The outcome of a stored case, if it is intact and its settings and input are still the same.

        Without `rehash` no file is read to find out, and one that was touched counts as changed.
        """
        store = workspace.store(case.name)
        try:
            records = unlink(linked := store.records)
            if case.problem or records["decision"]["key"] != self._key(case, self.kind.inspect(case)):
                return None
            sources = self._files(case, records["decision"]["tried"])
            for name, files in (("input", sources), ("output", store.files)):
                known = Fingerprint(**records["execution"][name])
                if not (known.matches(files) if rehash else known.is_untouched(files)):
                    return None
            return Outcome(**records["run"], resumed=True, seal=seal_of(linked))
        except (OSError, ValueError, LookupError, TypeError, CaseError):
            return None

    def _key(self, case: Case, inspection: Inspection) -> str:
        settings = [
            versions()["ctprep"],
            self.kind.identity,
            self.policy.name,
            asdict(self.recovery),
            self.after_fallback,
        ]
        return digest_json([settings, case.name, case.split, case.notes, inspection.profile])

    def _files(self, case: Case, tried: list[Choice]) -> list[Path]:
        return [file for choice in tried for file in self.kind.files(case, choice) if file.is_file()]

    def _settle(self, case: Case, attempt: Callable[[Trail, Inspection, Choice], Outcome]) -> Outcome:
        def decide(trail: Trail, inspection: Inspection) -> Outcome:
            return settle(inspection, self.policy, self.recovery, trail, partial(attempt, trail, inspection))

        return self._contain(case, decide)

    def _contain(self, case: Case, attempt: Callable[[Trail, Inspection], Outcome]) -> Outcome:
        """Whatever goes wrong ends as this case's outcome, and stops no other case."""
        trail = Trail()
        try:
            if case.problem:
                raise case.problem
            with trail.stage("inspect"):
                inspection = self.kind.inspect(case)
            return attempt(trail, inspection)
        except CaseError as error:
            return quarantined(case, error, trail)
        except Exception as error:
            run = {**trail.record("failed_system"), "traceback": traceback.format_tb(error.__traceback__)}
            return failed(case, error, run)

    def _produce(
        self,
        workspace: ResultsFolder,
        case: Case,
        trail: Trail,
        inspection: Inspection,
        choice: Choice,
        frozen: dict[str, Any] | None = None,
    ) -> Outcome:
        with trail.stage("load"):
            sources, digests = self._files(case, trail.tried), {}
            stamped = stamp(sources)
            inputs = self.kind.load(case, choice, digests)
            read = Fingerprint.of(sources, stamped, digests)
        if frozen:
            plan = get_type_hints(self.kind.resolve)["return"].model_validate(frozen["decision"]["plan"])
        else:
            with trail.stage("resolve"):
                plan = self.kind.resolve(inputs)
        with workspace.staging(case.name) as store:
            with trail.stage("execute"):
                execution = self.kind.execute(plan, inputs, store)
            columns = {k: v for option in choice.values() for k, v in inspection.columns.get(option, {}).items()}
            with trail.stage("verify"):
                verification = self.kind.verify(plan, inputs, execution, store)
                signature, files = _signature(columns, execution, store), store.files
                written = Fingerprint.of(files, stamp(files), execution.digests)
                columns |= execution.columns | (_compare(frozen, signature, written) if frozen else {})
            with trail.stage("preview"):
                picture = preview(store, execution.focus)
            told = [note for option in choice.values() for note in inspection.notes.get(option, ())]
            notes = [*case.notes, *told, *(f"passed over {f}" for f in trail.failures), *execution.notes]
            state: State = "complete_fallback" if self.after_fallback else trail.state
            run = {"case": case.name, "state": state, "split": case.split, "notes": notes, "columns": columns}
            run["run"] = trail.record(state)
            decision = {"key": self._key(case, inspection), "policy": self.policy.name, "tried": trail.tried}
            decision |= {**trail.audit, "choice": choice, "plan": plan.model_dump(mode="json")}
            facts = {"input": asdict(read), "output": asdict(written), "predicted_bytes": SITE.get().predicted}
            payloads = {
                "profile": inspection.profile,
                "decision": decision,
                "execution": facts | execution.record,
                "verification": {**verification, "signature": signature, "picture": picture},
                "run": run,
            }
            store.write_records(records := link(payloads))
        return Outcome(**run, seal=seal_of(records))


def _signature(columns: Mapping[str, Any], execution: Execution, store: Store) -> dict[str, Any]:
    """What a result means, whatever its bits."""
    grid = store.grid()
    signature = {**columns, "shape": grid.shape, "affine": grid.affine, "label coverage": execution.signature}
    return json.loads(json.dumps(signature | {"classes": {layer: store.classes(layer) for layer in store.layers}}))


def _compare(frozen: dict[str, Any], signature: dict[str, Any], written: Fingerprint) -> dict[str, str]:
    expected = frozen["verification"]["signature"]
    if changed := [name for name in {**expected, **signature} if expected.get(name) != signature.get(name)]:
        cause = f"the result differs from the original in its {', '.join(changed)}"
        raise CaseError("replay", cause, "Use the release of ctprep that made the original.", "changed_result")
    return {"replay": "identical" if written.digest == frozen["execution"]["output"]["digest"] else "same signature"}


def _changed_input() -> CaseError:
    return CaseError("replay", "its input has changed", "Restore the input, or run the job afresh.", "changed_input")


def quarantined(case: Case, error: CaseError, trail: Trail | None = None) -> Outcome:
    run = {**(trail or Trail()).record("quarantined"), "category": error.category}
    return Outcome(case.name, "quarantined", error.reason, error.remedy, case.split, run=run)


def failed(case: Case, error: BaseException, run: dict[str, Any] | None = None) -> Outcome:
    """The outcome of a software or I/O failure. A path in the error is left out: it may name a patient."""
    reason = f"{type(error).__name__}: {error}"
    remedy = "Run the same command again. If the failure repeats, report it with this case's entry in run.json."
    if isinstance(error, MemoryError):
        reason, remedy = "out of memory", "Set a --memory-limit or use fewer --workers, and run the command again."
    elif isinstance(error, OSError) and error.strerror:
        reason, remedy = f"I/O error: {error.strerror}", "Check the disk and its free space, and run the command again."
    elif isinstance(error, TimeoutError):
        reason, remedy = str(error), "Check that its files can be read, or raise --time-limit; then run it again."
    return Outcome(case.name, "failed_system", reason, remedy, case.split, run=run or {})
