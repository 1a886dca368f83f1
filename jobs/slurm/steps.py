"""Run one step of a submitted job.

A single step calls the job's function from the start. Where that would run cases, it either leaves them for the
next array and stops, or takes the outcomes that an earlier array left. An array task only runs its share.
"""

import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...engine.flow import Flow, Outcome
from ...engine.results_folder import ResultsFolder
from ...storage.cases import Case, Dataset
from ...storage.errors import UsageError
from ...storage.files import digest, replacing
from ...storage.output_folder import claim
from ..driver import OPENER, Batch, Request, Work, holding, run_cases
from ..executors.resources import ELSEWHERE, Resources
from ..executors.runner import Runner
from ..progress import Display
from ..results.slurm_state import ARRAYS, STEPS, Chain


class _HandedOver(BaseException):
    """This step's part is done."""


def run_step(step: str, call: Callable[[], object]) -> None:
    """`call` runs the submitted command."""
    with intercepting(partial(_open, step), elsewhere=step not in ARRAYS):
        try:
            call()
        except _HandedOver:
            return


@contextmanager
def intercepting(opener: Any, elsewhere: bool) -> Iterator[None]:
    tokens = OPENER.set(opener), ELSEWHERE.set(elsewhere)
    try:
        yield
    finally:
        OPENER.reset(tokens[0])
        ELSEWHERE.reset(tokens[1])


@contextmanager
def _open(step: str, request: Request, root: Path, resources: Resources, display: Display) -> Iterator[Batch]:
    chain = Chain(root)
    if not chain.facts:
        raise UsageError(f"{root} has no submission in progress. Submit the command again.")
    if step in ARRAYS:
        with claim(root, request.job, shared=True):
            _run_share(chain, step, int(os.environ["SLURM_ARRAY_TASK_ID"]), resources, display)
        raise _HandedOver
    if error := chain.facts.get("error"):
        raise UsageError(error)
    try:
        with holding(_Step(step, request, root, replace(resources, device="cpu"), display)) as batch:
            yield batch
            chain.forget()
    except Exception as error:
        chain.fail(f"Step {step} failed: {error}")
        raise


def _run_share(chain: Chain, step: str, number: int, resources: Resources, display: Display) -> None:
    """A task that was pre-empted finds its journal, and goes on from there."""
    if not (share := chain.folder / f"{step}-{number}").exists():
        return
    (title, work, cases, peaks, splits), journal = _load(share), chain.journal(step, number)
    done = {outcome["case"] for outcome in journal.values() if outcome["state"] != "failed_system"}
    workspace, todo = ResultsFolder(chain.root, share.name), [case for case in cases if case.name not in done]
    work = partial(work, workspace) if step == "partitions" else work
    workspace.sweep()
    try:
        with Runner(resources, display, workspace.scratch) as runner:
            for case, outcome in run_cases(runner, display, title, work, todo, peaks, splits):
                journal.put(digest(case.name), vars(outcome))
    finally:
        workspace.sweep()


class _Step(Batch):
    def __init__(self, step: str, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._step, self._chain = step, Chain(self.workspace.root)
        self.started = self._chain.facts["submitted"]

    @property
    def spare_bytes(self) -> int:
        return 0

    def _find(self, source: Path) -> Dataset:
        """Every step sees the cases that the first one found."""
        path = self._chain.folder / f"found-{digest(os.path.abspath(source))}"
        if not path.exists():
            _dump(path, super()._find(source))
        return _load(path)

    def each(
        self,
        title: str,
        work: Callable[[Case], Outcome],
        cases: Sequence[Case],
        peaks: Mapping[str, int],
        splits: bool = False,
    ) -> Iterator[tuple[Case, Outcome]]:
        self._hand_over("profile", title, work, cases, peaks, splits)
        known = self._outcomes("profile")
        yield from ((case, known[case.name]) for case in cases if case.name in known)
        if missing := sum(case.name not in known for case in cases):
            self.notes.append(f"{missing} cases were not surveyed; see the logs in slurm/. Submit the command again.")
            raise InterruptedError(self.notes[-1].rstrip("."))

    def run(
        self, title: str, flow: Flow, cases: Sequence[Case], peaks: Mapping[str, int], splits: bool = False
    ) -> None:
        self.outcomes |= self._outcomes("partitions")
        super().run(title, flow, cases, peaks, splits)

    def _produce(
        self, title: str, work: Work, cases: Sequence[Case], peaks: Mapping[str, int], splits: bool
    ) -> Iterator[tuple[Case, Outcome]]:
        self._hand_over("partitions", title, work, cases, peaks, splits)
        if cases:
            self.notes.append("Some tasks ended early; see the logs in slurm/. Submit the command again to resume.")
        return iter(())

    def _outcomes(self, array: str) -> dict[str, Outcome]:
        return {entry["case"]: Outcome(**entry) for entry in self._chain.outcomes(array)}

    def _hand_over(
        self, array: str, title: str, work: Any, cases: Sequence[Case], peaks: Mapping[str, int], splits: bool
    ) -> None:
        """If `array` is still to come, deal the cases out to its tasks by size, and end this step."""
        if STEPS.index(self._step) > STEPS.index(array):
            return
        cases, count = sorted(cases, key=lambda case: -peaks.get(case.name, 0)), self._chain.facts["partitions"]
        for number in range(count):
            share = cases[number::count]
            own = {case.name: peaks.get(case.name, 0) for case in share}
            _dump(self._chain.folder / f"{array}-{number}", (title, work, share, own, splits))
        raise _HandedOver


def _dump(path: Path, value: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(pickle.dumps(value))


def _load(path: Path) -> Any:
    if path.stat().st_uid != os.getuid():
        raise UsageError(f"{path} belongs to another user. Submit the command again.")
    return pickle.loads(path.read_bytes())
