"""What a kind of job supplies to the driver. docs/add-a-job.md builds one from scratch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from ..engine.flow import Flow, Outcome
from ..engine.options import checked, parameters, settings
from ..storage.cases import Case, Dataset
from .arguments import JobArguments, RunOptions
from .batch import Batch, Tasks
from .executors.resources import Resources
from .results.cohort import Cohort, StoredCase
from .spec import JobSpec

Given = TypeVar("Given", bound=RunOptions)
Row = Mapping[str, Any]


@dataclass(frozen=True)
class Plot:
    """A scatter plot in the report, of two columns of cases.csv."""

    title: str
    x: str
    y: str
    x_tolerance: float | None = None
    """Marks outliers along x. Their usual spread is taken to be at least this, in the column's unit."""
    y_tolerance: float | None = None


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
    listed: ClassVar[Sequence[str]] = ()
    """The keys of the execution record that hold lists of rows. The report shows each as a table."""
    surveys = False
    """Whether `survey` may have work to do. Without it, Slurm is spared two steps."""

    def __init__(self, spec: JobSpec) -> None:
        """Check the request, without reading the input or writing anything. `submit` relies on this."""
        self.spec = spec
        self.arguments: Given = checked(self.Arguments, spec.arguments)
        self.out = Path(vars(self.arguments)["out"])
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
        """Find the cases."""
        return batch.find_cases(Path(self.inputs["input"]))

    def adjust(self, resources: Resources) -> Resources:
        """Change the default number of workers or the time limit. It must not rely on what `discover` found."""
        return resources

    def survey(self, batch: Batch) -> Tasks | None:
        """Work to do on some cases before any is run, such as measuring the cohort."""
        return None

    def surveyed(self, batch: Batch, outcome: Outcome) -> None:
        """Take in the survey of one case. A case whose survey fails is set aside, and does not come here."""

    @abstractmethod
    def freeze(self, batch: Batch) -> Flow | None:
        """Decide what holds for the whole cohort, and return the flow that runs each case. None runs no case."""

    def peak(self, case: Case) -> tuple[int, bool]:
        """The bytes of memory that a case will need, and whether it will be split into slabs for other workers."""
        return 0, False

    def before_cases(self, batch: Batch) -> None:
        """Called once the cases that are up to date are known, before the others are run."""

    def after_cases(self, batch: Batch) -> None:
        """Called when no more cases will be run, even if the job was stopped early."""

    @staticmethod
    def rows(case: StoredCase, outcome: Outcome) -> Mapping[str, Iterable[Row]]:
        """A complete case's rows, for each of `tables`."""
        return {}

    @staticmethod
    def summary(cohort: Cohort) -> Iterable[str]:
        """Lines for the terminal and for the top of the report."""
        return ()

    @staticmethod
    def check(case: StoredCase) -> str | None:
        """For `verify`: what is wrong with the files that the job keeps for a case outside its store."""
        return None
