"""Run one phase of a submitted job. The batch and the tasks pass from step to step as files in the output folder."""

import os
import pickle
import pkgutil
from pathlib import Path
from typing import Any

import cloudpickle

from ...engine.gpu.install import require_gpu
from ...engine.outcome import Outcome
from ...engine.results_folder import ResultsFolder
from ...storage.errors import UsageError
from ...storage.files import digest, replacing
from ...storage.output_folder import claim
from .. import driver
from ..batch import Batch, Tasks
from ..executors.runner import Runner
from ..job import Job
from ..progress import Display
from ..results.cohort import Cohort
from ..results.slurm_state import ARRAYS, Chain
from ..spec import BUILT_IN, JobSpec, add_job, find_job

_SEE_LOGS = "see the logs in slurm/. Submit the command again"


def run_step(step: str, root: Path) -> Cohort | None:
    """The last step returns the results."""
    chain, display = Chain(root), Display(True)
    _owned(chain.folder)
    facts = chain.facts
    if error := facts.get("error"):
        raise UsageError(error)
    spec = JobSpec.from_json(facts["spec"])
    if spec.job not in BUILT_IN:
        add_job(spec.job, pkgutil.resolve_name(facts["class"]))
    if step in ARRAYS:
        with claim(root, spec.job, shared=True):
            return _run_share(find_job(spec.job)(spec), step, int(os.environ["SLURM_ARRAY_TASK_ID"]), display)
    try:
        if step == "index":
            batch = Batch(find_job(spec.job)(spec), is_remote=True)
            batch.started = facts["submitted"]
        else:
            batch = _load(chain, "index" if step == "freeze" or "freeze" not in facts["jobs"] else "freeze")
        with driver.holding(batch, display):
            return _finalise(chain, batch) if step == "finalise" else _deal_out(chain, batch, step)
    except Exception as error:
        chain.fail(f"Step {step} failed: {error}")
        raise


def _deal_out(chain: Chain, batch: Batch, step: str) -> None:
    """Do this step's phases, and leave a share of the resulting tasks for each task of the next array."""
    if step == "index" and "freeze" in chain.facts["jobs"]:
        array, tasks = "profile", driver.index(batch)
        _dump(chain, "surveyed", [case.name for case in tasks.cases] if tasks else [])
    elif step == "index":
        driver.index(batch)
        array, tasks = "partitions", driver.freeze(batch, ())
    else:
        array, tasks = "partitions", driver.freeze(batch, _survey(chain))
    count = chain.facts["partitions"]
    for number in range(count):
        _dump(chain, f"{array}-{number}", tasks and tasks.share(number, count))
    _dump(chain, step, batch)


def _survey(chain: Chain) -> list[Outcome]:
    known, wanted = _outcomes(chain, "profile"), _load(chain, "surveyed")
    if missing := sum(name not in known for name in wanted):
        raise InterruptedError(f"{missing} cases were not surveyed; {_SEE_LOGS}")
    return [known[name] for name in wanted]


def _finalise(chain: Chain, batch: Batch) -> Cohort:
    batch.outcomes |= _outcomes(chain, "partitions")
    driver.resume(batch)  # a task may have been killed between storing a case and noting it
    if batch.pending:
        batch.notes.append(f"Some tasks ended early; {_SEE_LOGS} to resume.")
    cohort = driver.finalise(batch, ())
    chain.forget()
    return cohort


def _run_share(job: Job[Any], array: str, number: int, display: Display) -> None:
    """A task that was pre-empted finds its journal, and goes on from there."""
    chain, name = Chain(job.out), f"{array}-{number}"
    tasks: Tasks | None = _load(chain, name)
    if tasks is None:
        return
    journal, folder = chain.journal(array, number), ResultsFolder(job.out, name)
    done = {outcome["case"] for outcome in journal.values() if outcome["state"] != "failed_system"}
    tasks = Tasks(tasks.title, tasks.work, [case for case in tasks.cases if case.name not in done], tasks.peaks)
    folder.sweep()
    try:
        if job.resources.device == "cuda":
            require_gpu()
        with Runner(driver.resources_for(job, tasks.cases, display, is_remote=True), display, folder.scratch) as runner:
            for outcome in tasks.run("survey" if array == "profile" else "run", runner, folder):
                journal.put(digest(outcome.case), vars(outcome))
    finally:
        folder.sweep()


def _outcomes(chain: Chain, array: str) -> dict[str, Outcome]:
    return {entry["case"]: Outcome(**entry) for entry in chain.outcomes(array)}


def _dump(chain: Chain, name: str, value: object) -> None:
    with replacing(chain.folder / name) as temporary:
        temporary.write_bytes(cloudpickle.dumps(value))


def _load(chain: Chain, name: str) -> Any:
    if not (path := chain.folder / name).exists():
        raise InterruptedError(f"an earlier step did not finish; {_SEE_LOGS}")
    return pickle.loads(_owned(path).read_bytes())


def _owned(path: Path) -> Path:
    """These files name code to run, so only the user's own are trusted."""
    if not path.exists() or path.stat().st_uid != os.getuid():
        raise UsageError(f"{path} is missing, or belongs to another user. Submit the command again.")
    return path
