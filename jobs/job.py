"""What a kind of job supplies to the driver. docs/add-a-job.md builds one from scratch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from ..engine.corrections.applying import Corrector
from ..engine.flow import Flow
from ..engine.hardware import Hardware
from ..engine.options import checked, parameters, settings
from ..engine.outcome import Outcome
from ..engine.stored.case import StoredCase
from ..storage.cases import Case, Dataset
from .arguments import JobArguments, RunOptions
from .batch import Batch, Tasks
from .executors.resources import Resources
from .results.cohort import Cohort
from .spec import JobSpec

Given = TypeVar("Given", bound=RunOptions)
Row = Mapping[str, Any]


@dataclass(frozen=True)
class Plot:
    """A scatter plot in the report, of two columns of cases.csv."""

    title: str
    """Shown above the plot."""
    x: str
    """The column for the horizontal axis."""
    y: str
    """The column for the vertical axis."""
    x_tolerance: float | None = None
    """Marks outliers along x. Their usual spread is taken to be at least this, in the column's unit."""
    y_tolerance: float | None = None
    """The same for y."""


class Job(ABC, Generic[Given]):
    """A kind of job. Only `freeze` must be written; the methods are listed in the order in which they are called.

    On Slurm the phases run in different processes, and the job is pickled between them with all its attributes.
    """

    Arguments: ClassVar[type] = JobArguments
    """The dataclass that declares its paths and options."""
    title: ClassVar[str] = "Running"
    """Shown beside the progress bar."""
    tables: ClassVar[Mapping[str, Sequence[str]]] = {}
    """The name of each CSV file that `rows` fills, with its columns after "case"."""
    plots: ClassVar[Sequence[Plot]] = ()
    """The report's scatter plots."""
    listed: ClassVar[Sequence[str]] = ()
    """The keys of the execution record that hold lists of rows. The report shows each as a table.

    A row whose "picture" names one of the case's attached files leads to that picture.
    """
    worst: ClassVar[Mapping[str, str]] = {}
    """Columns of cases.csv, each with its bad end: "lowest" or "highest". The report pictures the cases at that end."""
    surveys = False
    """Whether `survey` may have work to do. Without it, Slurm is spared two steps."""

    def __init__(self, spec: JobSpec) -> None:
        """Check the request, without reading the input or writing anything. `submit` relies on this."""
        self.spec = spec
        """What was asked for."""
        self.arguments: Given = checked(self.Arguments, spec.arguments)
        """The checked arguments, as an instance of `Arguments`."""
        self.out = Path(vars(self.arguments)["out"])
        """The output folder."""
        self.original = None if spec.replay_of is None else Cohort(spec.replay_of)
        """In a replay, the results that are made again."""
        self.resources = Resources.of(self.arguments)
        """As they were asked for. `batch.resources` has those that the cases get."""

    @property
    def settings(self) -> dict[str, Any]:
        """The options that run.json records. A replay is given these as its arguments."""
        return settings(self.arguments)

    @property
    def inputs(self) -> dict[str, str]:
        """The paths that sources.csv records, by the names of their arguments."""
        names = (name for name, p in parameters(self.Arguments).items() if p.option.role == "input")
        return {name: path for name in names if (path := getattr(self.arguments, name))}

    def discover(self, batch: Batch) -> Dataset:
        """Find the cases.

        Args:
            batch: The run so far: its cases, their outcomes and the output folder.
        """
        return batch.find_cases(Path(self.inputs["input"]))

    def adjust(self, resources: Resources) -> Resources:
        """Change the default number of workers or the time limit. It must not rely on what `discover` found.

        Args:
            resources: The device, workers and limits that the run would have.
        """
        return resources

    def survey(self, batch: Batch) -> Tasks | None:
        """Work to do on some cases before any is run, such as measuring the cohort.

        Args:
            batch: The run so far: its cases, their outcomes and the output folder.
        """
        return None

    def surveyed(self, batch: Batch, outcome: Outcome) -> None:
        """Take in the survey of one case. A case whose survey fails is set aside, and does not come here.

        Args:
            batch: The run so far: its cases, their outcomes and the output folder.
            outcome: What the case's survey returned.
        """

    @abstractmethod
    def freeze(self, batch: Batch) -> Flow | None:
        """Decide what holds for the whole cohort, and return the flow that runs each case. None runs no case.

        Args:
            batch: The run so far: its cases, their outcomes and the output folder.
        """

    def peak(self, case: Case) -> tuple[int, bool]:
        """The bytes of memory that a case will need, and whether it will be split into slabs for other workers.

        Args:
            case: A case that is about to be run.
        """
        return 0, False

    def before_cases(self, batch: Batch) -> None:
        """Called once the cases that are up to date are known, before the others are run.

        Args:
            batch: The run so far: its cases, their outcomes and the output folder.
        """

    def after_cases(self, batch: Batch) -> None:
        """Called when no more cases will be run, even if the job was stopped early.

        Args:
            batch: The run so far: its cases, their outcomes and the output folder.
        """

    @staticmethod
    def rows(case: StoredCase, outcome: Outcome) -> Mapping[str, Iterable[Row]]:
        """A complete case's rows, for each of `tables`.

        Args:
            case: Its stored result.
            outcome: Its row of cases.csv.
        """
        return {}

    @staticmethod
    def summary(cohort: Cohort) -> Iterable[str]:
        """Lines for the terminal and for the top of the report.

        Args:
            cohort: The results.
        """
        return ()

    @staticmethod
    def sections(cohort: Cohort) -> Mapping[str, Iterable[Row]]:
        """Tables on the whole cohort for the report, by their titles. A row that has a "case" leads to that case.

        Args:
            cohort: The results.
        """
        return {}

    @staticmethod
    def reported(cohort: Cohort, outcome: Outcome) -> tuple[Outcome, str | None]:
        """Called as the report is written. Returns the outcome to show, and the path in OUT of the case's own page.

        Args:
            cohort: The results.
            outcome: A complete case's row of cases.csv.
        """
        return outcome, None

    @staticmethod
    def corrector(cohort: Cohort, hardware: Hardware) -> Corrector | None:
        """What applies the masks that a user corrects in the workspace. `freeze` must give its flow one too.

        Args:
            cohort: The results.
            hardware: Where the work is to be done.
        """
        return None

    @staticmethod
    def check(case: StoredCase) -> str | None:
        """For `verify`: what is wrong with the files that the job keeps for a case outside its store.

        Args:
            case: A complete case.
        """
        return None
