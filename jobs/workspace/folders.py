"""The folders that a workspace shows, read again whenever a run has changed them."""

from contextlib import suppress
from pathlib import Path

from ...engine.corrections.applying import VERSION_COLUMN
from ...engine.corrections.saved import Applied, Corrections
from ...engine.corrections.verdicts import VERDICTS_FILE, VerdictRecord, read_verdicts
from ...engine.outcome import Outcome
from ...engine.records import CaseRecords
from ...engine.reruns import RUN_FILE
from ...engine.resection.edits import SurfaceEdits
from ...engine.resection.inputs import source_files
from ...engine.roster import recorded_inputs
from ...engine.stored.case import StoredCase
from ...storage.errors import UsageError
from ...storage.files import digest, stamp
from ...storage.output_folder import is_ours, made_by
from ..results.cohort import Cohort

UPLOADS, MEASURED, PLANNED = "uploads", "measured", "planned"


class _Watched:
    """A results folder that may not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._read: tuple[object, Cohort | None, dict[str, Outcome]] = (None, None, {})

    def read(self) -> tuple[Cohort | None, dict[str, Outcome]]:
        now, known = _stamp_if_any(self.path / RUN_FILE), self._read
        if now is None:
            return None, {}
        if now != known[0]:
            cohort = Cohort(self.path)
            self._read = known = now, cohort, {outcome.case: outcome for outcome in cohort.outcomes}
        return known[1:]

    def case(self, name: str) -> StoredCase | None:
        cohort, _ = self.read()
        return cohort[name] if cohort is not None and name in cohort else None


class Workspace:
    """A results folder with its plans, or a folder of uploads with the results made from them.

    Args:
        folder: The output folder of any job, an empty folder, or one that began empty.
        plans: The output folder of `plan` for a folder of `liver`. By default `planned` inside `folder`.
    """

    def __init__(self, folder: str | Path, plans: str | Path | None = None) -> None:
        self.root = Path(folder).absolute()
        """The folder that was opened."""
        if not self.root.is_dir():
            raise UsageError(f"{self.root} is not a folder. Name a results folder, or make an empty one.")
        self.takes_uploads = not (self.root / RUN_FILE).exists() and not is_ours(self.root)
        """Whether it began empty."""
        if self.takes_uploads and (others := _foreign(self.root)):
            cause = f"{self.root} holds no ctprep results, and is not empty (it has {others[0]!r})."
            raise UsageError(f"{cause} Name the OUT folder of an earlier command, or an empty folder.")
        self._results = _Watched(self.root / MEASURED if self.takes_uploads else self.root)
        self._plans = _Watched(Path(plans).absolute() if plans else self.root / PLANNED)
        self._source: _Watched | None = None
        if self.job == "plan":
            self._plans = self._results
        if plans and (self.job != "liver" or (self.plans is not None and self.plans.job != "plan")):
            raise UsageError("--plans names the OUT of 'ctprep plan', for the OUT of 'ctprep liver'. Check both paths.")

    @property
    def results_folder(self) -> Path:
        """Where the cases are stored."""
        return self._results.path

    @property
    def plans_folder(self) -> Path:
        """Where their plans are stored, or would be."""
        return self._plans.path

    @property
    def cohort(self) -> Cohort | None:
        """The results as they are now. None before the first run."""
        return self._results.read()[0]

    @property
    def job(self) -> str:
        """The kind of job that made the results, or will."""
        return "liver" if (cohort := self.cohort) is None else cohort.job

    @property
    def is_changeable(self) -> bool:
        """Whether jobs may be run on it and its masks corrected. An export, such as a copy to share, is only shown."""
        return self.takes_uploads or made_by(self.root) == self.job

    @property
    def plans(self) -> Cohort | None:
        """The results of `plan`, if it has been run."""
        return self._plans.read()[0]

    @property
    def stamp(self) -> str:
        """Changes whenever a case's row, a plan's row or a verdict does."""
        files = self.results_folder / RUN_FILE, self.plans_folder / RUN_FILE, self.results_folder / VERDICTS_FILE
        return digest(repr(list(map(_stamp_if_any, files))))

    @property
    def verdicts(self) -> dict[str, VerdictRecord]:
        """The reviewer's verdict on each case that has one."""
        return read_verdicts(self.results_folder)

    def outcome(self, name: str) -> Outcome:
        """A case's row of cases.csv, whatever its state.

        Args:
            name: The case's name.
        """
        if not (outcome := self._results.read()[1].get(name)):
            raise UsageError(f"{name!r} is not a case of this folder. Check the name against the list of cases.")
        return outcome

    def case(self, name: str) -> StoredCase:
        """A complete case, with its saved corrections applied. For any other, UsageError gives the reason.

        Args:
            name: The case's name.
        """
        outcome = self.outcome(name)
        if not (case := self._results.case(name)):
            raise UsageError(f"{name!r} has no result: {outcome.reason or outcome.state}. {outcome.remedy}".strip())
        return case

    def scanned(self, name: str) -> StoredCase:
        """The case that has the scan and masks. In a folder of `plan` it is the measured one, if that is still there.

        Args:
            name: The case's name.
        """
        if self.job == "plan" and not self._source and (source := recorded_inputs(self.root).get("input")):
            self._source = _Watched(Path(source))
        return (self._source and self._source.case(name)) or self.case(name)

    def mask_version(self, name: str) -> int:
        """The number of the last save that a case's masks have. It is 0 if they are as the job made them.

        Args:
            name: The case's name.
        """
        if not self.outcome(name).is_complete:
            return 0
        return self.scanned(name).records["run"]["columns"].get(VERSION_COLUMN, 0)

    def plan_outcome(self, name: str) -> Outcome | None:
        """A case's row in the cases.csv of its plans, if it has one.

        Args:
            name: The case's name.
        """
        return self._plans.read()[1].get(name)

    def planned(self, name: str) -> StoredCase | None:
        """A case's plan, if it has one that was made from its masks and surface as they are saved now.

        Args:
            name: The case's name.
        """
        plan, outcome = self._plans.case(name), self.plan_outcome(name)
        if not plan or not outcome or outcome.attempt:
            return None
        if (measured := self.scanned(name)) == plan:
            return plan
        if (
            Corrections.read(measured.path.parents[1], name).number
            > Applied.of(CaseRecords.read(measured.store)[0]).version
        ):
            return None
        files = source_files(measured.store, SurfaceEdits(self.plans_folder, name))
        return plan if CaseRecords.read(plan.store)[0].execution.input.matches(files) else None


def measured_case(workspace: Workspace, name: str) -> StoredCase:
    """The case that a plan is made from. Raises UsageError if only its plan is left."""
    if (case := workspace.scanned(name)).path.parents[1] == workspace.plans_folder:
        raise UsageError("The output of 'ctprep liver' that these plans were made from is gone. Put it back.")
    return case


def require_plannable(workspace: Workspace, *jobs: str) -> None:
    """Raise UsageError unless the workspace has results of one of these jobs, and jobs may be run on it."""
    if workspace.cohort is None or workspace.job not in jobs or not workspace.is_changeable:
        raise UsageError("Planning starts from the output of 'ctprep liver'. Serve that folder.")


def _stamp_if_any(path: Path) -> str | None:
    with suppress(FileNotFoundError):
        return stamp([path])
    return None


def _foreign(root: Path) -> list[str]:
    names = (path.name for path in root.iterdir())
    return sorted(name for name in names if name not in (UPLOADS, MEASURED, PLANNED) and not name.startswith("."))
