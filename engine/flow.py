"""The steps that every job takes for one case: inspect, choose, load, plan, execute, verify and commit."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, TypeVar, get_type_hints

from pydantic import BaseModel

from ..kernels.backend.device import is_gpu_error
from ..storage.cases import Case
from ..storage.errors import CaseError, Category, Doubt
from ..storage.files import Digests, Fingerprint, digest_json, stamp
from ..storage.zarr.store import Store
from .corrections.applying import Corrector
from .corrections.saved import Applied, Corrections
from .hardware import CASE_RESOURCES
from .input_changes import has_the_same_classes, offers_the_same, refuse_emptied, refuse_shrunk
from .outcome import Outcome, Trail, crashed, quarantined
from .policy.custom import CustomPolicy
from .policy.guard import AUDIT_FIELDS, Catalog, Choice, guard
from .policy.rules import POLICIES, Policy, View
from .records import (
    BrokenRecords,
    CaseRecords,
    DecisionRecord,
    ExecutionRecord,
    History,
    RunRecord,
    State,
    VerificationRecord,
    key_prefix,
    signature_of,
)
from .results_folder import ResultsFolder
from .volumes.preview import preview

Result = TypeVar("Result")
Inputs = TypeVar("Inputs")
Plan = TypeVar("Plan", bound=BaseModel)

REPLANNED: set[Category] = {"conversion_failure", "quality_control", "modality_mismatch", "out_of_candidate"}
"""After a failure of these categories, the policy may choose another option."""
LEFT_TO_EXPERT: set[Category] = {
    *REPLANNED,
    "missing_metadata",
    "excluded_candidate",
    "malformed_choice",
    "policy_failure",
}
"""After a failure of these categories, the expert rules may choose in place of the policy."""


@dataclass(frozen=True)
class Recovery:
    """What may be tried after a failure. Each step is taken at most once, and none makes more options eligible."""

    correct: bool = True
    """Ask the policy again after a malformed answer."""
    replan: bool = True
    """Let the policy choose another option after its first one failed."""
    fallback: bool = True
    """Let the expert rules choose in place of the policy."""


CORRECT_ONLY = Recovery(replan=False, fallback=False)
"""Never try another series. For jobs such as liver and register, where it would answer a different question."""


@dataclass(frozen=True)
class Inspection:
    """What a case's headers say, and the options that a policy can choose from."""

    profile: dict[str, Any]
    """The facts from the headers, which are stored as the profile record."""
    view: View
    """The facts that a policy may see."""
    catalog: Catalog
    notes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each option: what to tell the user if it is chosen."""
    columns: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For each option: what it adds to the case's row of cases.csv."""
    classes: Mapping[int, str] = field(default_factory=dict)
    """The name of each label value in the result. A stored case is redone only if one of its own has changed."""


@dataclass(frozen=True)
class Execution:
    """What carrying out a plan produced, besides the stored arrays."""

    record: dict[str, Any]
    """The job's results as JSON, which go into the execution record."""
    columns: dict[str, Any]
    """For this case's row of cases.csv."""
    notes: tuple[str, ...]
    """Those that are a `Doubt` go to the outcome's `review`."""
    digests: Digests
    """Of the files written."""
    signature: dict[str, Any] = field(default_factory=dict)
    """Results that a replay must reproduce, besides the series, the geometry and the classes."""
    focus: tuple[int, ...] | None = None
    """The voxel that the case's picture should go through."""
    voxels: str = ""
    """A digest of the scan's voxels. Cases that have the same one are kept in one split."""
    planes: dict[int, Any] = field(default_factory=dict, compare=False, repr=False)
    """By axis: the stored image's planes for the picture. A verifier that decodes them anyway may leave them here."""


class Kind(Protocol[Inputs, Plan]):
    """The steps that a kind of job implements for one case. Any of them may raise `CaseError` to quarantine it."""

    @property
    def identity(self) -> object:
        """As JSON, every setting that affects a result. A change recomputes each case."""
        ...

    def inspect(self, case: Case) -> Inspection:
        """List the case's options from its headers, without reading voxels."""
        ...

    def files(self, case: Case, choice: Choice) -> list[Path]:
        """The input files of a choice. A change to any of them recomputes the case."""
        ...

    def load(self, case: Case, choice: Choice, digests: Digests) -> Inputs:
        """Read the chosen input and check its quality. Add the digest of each file read to `digests`."""
        ...

    def resolve(self, inputs: Inputs) -> Plan:
        """Make every decision, as a plan. Annotate the return type: replay reads a stored plan back with it."""
        ...

    def execute(self, plan: Plan, inputs: Inputs, store: Store) -> Execution:
        """Carry out the plan, writing the result into `store`."""
        ...

    def verify(self, plan: Plan, inputs: Inputs, execution: Execution, store: Store) -> dict[str, Any]:
        """Read `store` back and check it independently. Return what was measured, for the verification record."""
        ...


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
    """Merge failures into one error: the first, followed by the causes of the others."""
    first, *others = {failure.reason: failure for failure in failures}.values()
    causes = [first.cause, *(other.reason for other in others[:4])]
    causes += [f"and {len(others) - 4} more"] if len(others) > 4 else []
    return CaseError(first.subject, "; ".join(causes), first.remedy, first.category)


@dataclass(frozen=True)
class Flow:
    """A kind of job with its policy, ready to run cases."""

    kind: Kind[Any, Any]
    policy: Policy
    recovery: Recovery = Recovery()
    after_fallback: bool = False
    """Whether the expert rules, and not the policy, decided for the whole cohort."""
    overwrite: bool = False
    """Whether input that has shrunk may replace a result, and results of other releases are made again."""
    outdated: frozenset[str] = frozenset()
    """Stored cases that the cohort does not list as complete, so that their settings may be others."""
    corrector: Corrector | None = None
    """Applies a user's saved corrections, if the kind of job takes any."""

    def run(self, results: ResultsFolder, case: Case) -> Outcome:
        """Take a case to a final state. Unless it is complete, nothing has been stored."""
        return self.resume(results, case, rehash=True) or self._settle(case, partial(self._produce, results, case))

    def replay(self, original: ResultsFolder, results: ResultsFolder, case: Case) -> Outcome:
        """Run a case from the choice and plan stored in `original`. No policy is asked, and no failure is retried."""

        def attempt(trail: Trail, inspection: Inspection) -> Outcome:
            with trail.stage("guard"):
                frozen = CaseRecords.read(original.store(case.name))[0]
                trail.tried, trail.fell_back = frozen.decision.tried, frozen.run.state != trail.state
                offered = [*inspection.catalog.excluded, *chain(*inspection.catalog.choices.values())]
                if any(option not in offered for choice in trail.tried for option in choice.values()):
                    raise _changed_input()
                if not frozen.execution.input.matches(self._files(case, trail.tried)):
                    raise _changed_input()
                choice = guard(inspection.catalog, frozen.decision.choice)
            return self._produce(results, case, trail, inspection, choice, frozen)

        return self.resume(results, case, rehash=True) or self._contain(case, attempt)

    def foresee(self, case: Case, check: Callable[[Case, Choice], dict[str, Any]] = lambda *_: {}) -> Outcome:
        """Choose as `run` would, from the headers and `check` alone. The columns are the choice and what that found."""
        return self._settle(
            case, lambda trail, _, choice: Outcome(case.name, trail.state, columns=choice | check(case, choice))
        )

    def survey(self, measure: Callable[[Any], dict[str, Any]], case: Case) -> Outcome:
        """Choose and load a case as `run` would, store nothing, and return `measure` of it as the columns."""

        def attempt(trail: Trail, inspection: Inspection, choice: Choice) -> Outcome:
            return Outcome(case.name, trail.state, columns=measure(self.kind.load(case, choice, {})))

        return self._settle(case, attempt)

    def resume(self, results: ResultsFolder, case: Case, rehash: bool = False) -> Outcome | None:
        """The outcome of a stored case, or None if it is absent, damaged, or its settings or input have changed.

        Without `rehash` no file is read to find out, and one that was touched counts as changed.
        A fault in the software is not a reason to compute the case again: it gives a failed outcome.
        """
        store = results.store(case.name)
        try:
            records, seal = CaseRecords.read(store)
            if case.problem or not self._is_current(records, case, self.kind.inspect(case)):
                return None
            if self.corrector and Applied.of(records) != Corrections.read(results.root, case.name).stamp:
                return None
            sources = self._files(case, records.decision.tried)
            for known, files in ((records.execution.input, sources), (records.execution.output, store.files)):
                if not (known.matches(files) if rehash else known.is_untouched(files)):
                    return None
            return Outcome.of(records.run, seal, resumed=True)
        except (OSError, BrokenRecords, CaseError):
            return None
        except Exception as error:
            return crashed(case, error, Trail())

    def kept(self, results: ResultsFolder, name: str) -> Outcome | None:
        """The outcome of a stored case that is intact and has this flow's settings, whatever its input is now.

        The case has just failed, perhaps on reading this store, so no exception here may stop the others.
        """
        store = results.store(name)
        with suppress(Exception):
            records, seal = CaseRecords.read(store)
            is_listed = not self.overwrite and name not in self.outdated
            if (is_listed or self._has_settings(records)) and records.execution.output.matches(store.files):
                return Outcome.of(records.run, seal, resumed=True)
        return None

    def _is_current(self, records: CaseRecords, case: Case, inspection: Inspection) -> bool:
        """Whether a stored result has this run's settings and headers. Another release's key cannot say so."""
        if not has_the_same_classes(records, inspection.classes):
            return False
        if records.decision.is_of_this_release:
            return records.decision.key == self._key(case, inspection)
        profile = json.loads(json.dumps(inspection.profile))
        return not self.overwrite and case.name not in self.outdated and offers_the_same(records.profile, profile)

    def _has_settings(self, records: CaseRecords) -> bool:
        return records.decision.key.startswith(self._settings())

    def _settings(self) -> str:
        settings = [self.kind.identity, self.policy.name, asdict(self.recovery), self.after_fallback]
        return f"{key_prefix()}{digest_json(settings)} "

    def _key(self, case: Case, inspection: Inspection) -> str:
        facts = [case.name, case.split, case.notes, inspection.profile]
        if isinstance(self.policy, CustomPolicy) and self.policy.has_failed(inspection.view):
            facts.append("unanswered")  # the next run has another key, so it asks again and does not resume
        return self._settings() + digest_json(facts)

    def _stored(self, results: ResultsFolder, case: Case) -> CaseRecords | None:
        """The records of the result that this attempt would replace, unless it may be replaced by a poorer one."""
        with suppress(FileNotFoundError, NotADirectoryError, BrokenRecords):
            return None if self.overwrite else CaseRecords.read(results.store(case.name))[0]
        return None

    def _files(self, case: Case, tried: list[Choice]) -> list[Path]:
        return [file for choice in tried for file in self.kind.files(case, choice) if file.is_file()]

    def _settle(self, case: Case, attempt: Callable[[Trail, Inspection, Choice], Outcome]) -> Outcome:
        def decide(trail: Trail, inspection: Inspection) -> Outcome:
            return settle(inspection, self.policy, self.recovery, trail, partial(attempt, trail, inspection))

        return self._contain(case, decide)

    def _contain(self, case: Case, attempt: Callable[[Trail, Inspection], Outcome]) -> Outcome:
        """Inspect a case and attempt it. Any exception becomes this case's outcome, so it stops no other case."""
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
            if is_gpu_error(error):  # the worker tries the case again
                raise
            return crashed(case, error, trail)

    def _produce(
        self,
        results: ResultsFolder,
        case: Case,
        trail: Trail,
        inspection: Inspection,
        choice: Choice,
        frozen: CaseRecords | None = None,
    ) -> Outcome:
        """Load, plan, execute, verify and commit one choice. In a replay, the plan comes from `frozen`."""
        with trail.stage("load"):
            stored = self._stored(results, case)
            inputs, read = self._load(case, trail, inspection, choice, stored)
        if frozen:
            plan = get_type_hints(self.kind.resolve)["return"].model_validate(frozen.decision.plan)
        else:
            with trail.stage("resolve"):
                plan = self.kind.resolve(inputs)
        corrections = Corrections.read(results.root, case.name)
        corrector = self.corrector if corrections.versions else None
        with results.staging(case.name) as final:
            store = Store(final.path.with_name("uncorrected")) if corrector else final
            with trail.stage("execute"):
                execution = self.kind.execute(plan, inputs, store)
            columns = {k: v for option in choice.values() for k, v in inspection.columns.get(option, {}).items()}
            with trail.stage("verify"):
                verification = self.kind.verify(plan, inputs, execution, store)
                signature, files = signature_of(columns, execution.signature, store), store.files
                written = Fingerprint.of(files, stamp(files), execution.digests)
            with trail.stage("preview"):
                picture = preview(store, execution.focus, execution.planes)
            records = CaseRecords(
                profile=inspection.profile,
                decision=DecisionRecord(
                    key=self._key(case, inspection),
                    policy=self.policy.name,
                    tried=trail.tried,
                    choice=choice,
                    plan=plan.model_dump(mode="json"),
                    **trail.audit,
                ),
                execution=ExecutionRecord(
                    input=read, output=written, predicted_bytes=CASE_RESOURCES.get().predicted, **execution.record
                ),
                verification=VerificationRecord(signature=signature, picture=picture, **verification),
                run=self._run_record(case, trail, inspection, choice, columns, execution),
            )
            if corrector:
                del inputs
                records = corrector.apply(store, records, corrections, final)
            if stored:
                refuse_emptied(stored, results.store(case.name), final, is_corrected=corrector is not None)
            if frozen:
                records = records.changed(run={"columns": records.run.columns | _compare(frozen, records)})
            seal = records.write(final)
        return Outcome.of(records.run, seal)

    def _load(
        self, case: Case, trail: Trail, inspection: Inspection, choice: Choice, stored: CaseRecords | None
    ) -> tuple[Any, Fingerprint]:
        """Read a choice's input, unless it has shrunk since the `stored` result was made."""
        sources, digests = self._files(case, trail.tried), {}
        if stored and not stored.execution.input.matches(sources):
            offered = {key: [name] for key, name in choice.items()} if trail.failures else inspection.catalog.choices
            refuse_shrunk(case, stored, inspection.profile, offered)
        stamped = stamp(sources)
        inputs = self.kind.load(case, choice, digests)
        return inputs, Fingerprint.of(sources, stamped, digests)

    def _run_record(
        self, case: Case, trail: Trail, inspection: Inspection, choice: Choice, columns: dict[str, Any], done: Execution
    ) -> RunRecord:
        told = [note for option in choice.values() for note in inspection.notes.get(option, ())]
        notes = [*case.notes, *told, *(f"passed over {f}" for f in trail.failures), *done.notes]
        state: State = "complete_fallback" if self.after_fallback else trail.state
        return RunRecord(
            case=case.name,
            state=state,
            split=case.split,
            notes=list(map(str, notes)),
            review=[str(note) for note in notes if isinstance(note, Doubt)],
            columns=columns | done.columns,
            run=History(**trail.record(state)),
            voxels=done.voxels,
        )


def _compare(frozen: CaseRecords, records: CaseRecords) -> dict[str, str]:
    """The `replay` cell of cases.csv. Raises CaseError if the signature lacks or changes a fact of the original's."""
    expected, signature = frozen.verification.signature, records.verification.signature
    if changed := [name for name in expected if expected.get(name) != signature.get(name)]:
        cause = f"the result differs from the original in its {', '.join(changed)}"
        raise CaseError("replay", cause, "Use the release of ctprep that made the original.", "changed_result")
    is_identical = records.execution.output.digest == frozen.execution.output.digest
    return {"replay": "identical" if is_identical else "same signature"}


def _changed_input() -> CaseError:
    return CaseError("replay", "its input has changed", "Restore the input, or run the job afresh.", "changed_input")
