"""The arguments of each command that runs cases: its paths, its engine's options, and how it is run.

Each is declared here or in an `engine/*/options.py`, and nowhere else. `ctprep prepare --help` imports this module,
so it must import nothing that is slow to load.
"""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from ..engine.evaluate.options import Options as EvaluateOptions
from ..engine.liver.options import Options as LiverOptions
from ..engine.options import Option, absolute
from ..engine.prepare.options import Options as PrepareOptions
from ..engine.prepare.options import Orientation
from ..engine.register.options import Options as RegisterOptions
from ..engine.resection.options import Options as PlanOptions
from ..storage.errors import UsageError
from .progress import Listener

if TYPE_CHECKING:
    from .spec import JobSpec

MAX_NODES = 10_000


def input_path(help: str, metavar: str = "INPUT") -> Option:
    """Declare a path that a job reads. It is kept in sources.csv, where replay finds it."""
    return Option(help, metavar, parse=absolute, role="input")


def _other_path(help: str, metavar: str) -> Option:
    return Option(help, metavar, parse=absolute, role="run")


_NEW_OUT = _other_path("A new or empty folder, or one to resume.", "OUT")
Scans = Annotated[str | Path, input_path("A folder or archive of scans, one scan, or a CSV manifest.")]
Device = Annotated[
    Literal["auto", "cpu", "cuda"],
    Option("auto takes a GPU only where one was measured to be faster; cuda insists.", role="run"),
]
Workers = Annotated[
    int | None, Option("The number of worker processes. By default one a core.", "N", (1, math.inf), role="run")
]


@dataclass(frozen=True, kw_only=True)
class MachineOptions:
    """Where cases are run, and who watches them. None of these is recorded with the results."""

    config: Annotated[
        str | Path | None, _other_path("A TOML file with paths and options. Those given here override it.", "FILE")
    ] = None
    device: Device = "auto"
    workers: Workers = None
    memory_limit: Annotated[
        int | str | None, Option("For each worker, in bytes or with a unit, such as 4GB.", "SIZE", role="run")
    ] = None
    time_limit: Annotated[
        float | str | None,
        Option("For each case, in seconds or with a unit, such as 20m. By default 1h.", "TIME", role="run"),
    ] = None
    scheduler: Annotated[str | None, Option("Use this Dask cluster, not a local one.", "ADDRESS", role="run")] = None
    progress: Annotated[
        bool | Listener,
        Option("Whether to show progress on standard error; or a function to call with each event.", role="python"),
    ] = True
    cancel: Annotated[
        threading.Event | None, Option("Set it from any thread to stop the job, which raises Cancelled.", role="python")
    ] = None


@dataclass(frozen=True, kw_only=True)
class RunOptions(MachineOptions):
    """What every job takes."""

    overwrite: Annotated[
        bool, Option("Replace results in OUT that have other options or input. They go to retired/.", role="run")
    ] = False


@dataclass(frozen=True)
class JobArguments(RunOptions):
    """What a job takes that reads one input and writes one folder. A plug-in adds its options in a subclass."""

    input: Scans
    out: Annotated[str | Path, _NEW_OUT]


@dataclass(frozen=True, kw_only=True)
class Patterns:
    """Which files under INPUT are the scans and the masks, where their names do not tell."""

    images: Annotated[str | None, Option("Scans under INPUT, as in '{case}/venous.nii.gz'.", "PATTERN")] = None
    masks: Annotated[str | None, Option("Masks under INPUT, as in 'rois/{case}_{structure}'.", "PATTERN")] = None


@dataclass(frozen=True, kw_only=True)
class _Preparing(PrepareOptions):
    """What `prepare` and `bench` share."""

    recipe: Annotated[
        str | Path | None,
        _other_path("Keep the spacing and calibration of an earlier OUT, which may be this one.", "FOLDER"),
    ] = None


@dataclass(frozen=True)
class PrepareArguments(JobArguments, _Preparing, Patterns):
    """The arguments of `prepare`."""


@dataclass(frozen=True)
class InspectArguments(MachineOptions, PrepareOptions, Patterns):
    """The arguments of `inspect`."""

    input: Scans
    _: KW_ONLY
    voxels: Annotated[
        int,
        Option("Read this many scans, to check their voxels and find the body region.", "N", (0, math.inf), role="run"),
    ] = 20
    paths: Annotated[bool, Option("Show where each DICOM series is. Paths may name patients.", role="run")] = False
    manifest: Annotated[str | Path | None, _other_path("Write the cases as a new CSV file, to correct.", "FILE")] = None


@dataclass(frozen=True)
class BenchArguments(MachineOptions, _Preparing, Patterns):
    """The arguments of `bench`."""

    input: Annotated[str | Path | None, input_path("Your scans. By default, generated ones.", "[INPUT]")] = None
    _: KW_ONLY
    cases: Annotated[int | None, Option("How many to take. By default six a worker.", "N", (1, math.inf))] = None
    scratch: Annotated[
        str | Path | None, _other_path("Where to write: a folder on the disk that results would go to.", "FOLDER")
    ] = None


@dataclass(frozen=True)
class DemoArguments:
    """The arguments of `demo`."""

    out: Annotated[str | Path, _other_path("A new or empty folder.", "[OUT]")] = "ctprep-demo"
    _: KW_ONLY
    device: Device = "auto"
    workers: Workers = None


def _segmenter(given: str | Path) -> str:
    from ..engine.segmenting.choosing import settled

    return settled(given)


@dataclass(frozen=True)
class LiverArguments(JobArguments, LiverOptions, Patterns):
    """The arguments of `liver`."""

    input: Annotated[
        str | Path, input_path("A folder of masks for each case, label maps, DICOM with SEG, or a prepared cohort.")
    ]
    _: KW_ONLY
    orientation: Orientation = None
    segmenter: Annotated[
        str | Path | None,
        Option(
            "For scans without masks: vista3d or totalsegmentator, whose weights are downloaded, or a MONAI bundle. "
            "VISTA3D's weights are for non-commercial use only.",
            "NAME|FOLDER",
            parse=_segmenter,
            only_admits=True,
        ),
    ] = None


@dataclass(frozen=True)
class PlanArguments(JobArguments, PlanOptions):
    """The arguments of `plan`."""

    input: Annotated[str | Path, input_path("The output folder of 'ctprep liver'.", "LIVER_OUT")]


@dataclass(frozen=True)
class RegisterArguments(RunOptions, RegisterOptions):
    """The arguments of `register`."""

    fixed: Annotated[
        str | Path | None, input_path("A scan, a DICOM study, a prepared case, or a folder of those.", "FIXED")
    ] = None
    moving: Annotated[str | Path | None, input_path("What is aligned to it, in any of those forms.", "MOVING")] = None
    out: Annotated[str | Path | None, _NEW_OUT] = None
    _: KW_ONLY
    orientation: Orientation = None
    pairs: Annotated[
        str | Path | None,
        input_path(
            "In place of FIXED and MOVING, a table with a pair a row: case, fixed, moving and, if you like, labels, "
            "fixed_phase, moving_phase.",
            "CSV",
        ),
    ] = None
    labels: Annotated[
        str | Path | None, input_path("The moving scan's label map, or a folder of its masks.", "PATH")
    ] = None

    @staticmethod
    def places(free: list[str], count: int, keywords: Mapping[str, Any]) -> list[str]:
        """With --pairs, the one path is OUT."""
        return free[-1:] if keywords.get("pairs") and count == 1 else free

    def __post_init__(self) -> None:
        if not self.out or [bool(self.fixed), bool(self.moving)] != [not self.pairs] * 2:
            raise UsageError("Give FIXED MOVING OUT, or --pairs CSV OUT.")
        if self.pairs and self.labels:
            raise UsageError("--labels does not go with --pairs. Add a labels column to the CSV file.")


@dataclass(frozen=True)
class EvaluateArguments(RunOptions, EvaluateOptions):
    """The arguments of `evaluate`."""

    truth: Annotated[str | Path, input_path("The true labels: a folder of label maps, or a cohort.", "TRUTH")]
    predictions: Annotated[str | Path, input_path("The same for the predictions, named alike.", "PREDICTIONS")]
    out: Annotated[str | Path, _NEW_OUT]
    _: KW_ONLY
    orientation: Orientation = None


@dataclass(frozen=True)
class ReplayArguments(RunOptions):
    """The arguments of `replay`."""

    out: Annotated[str | Path, _other_path("The output folder of an earlier command.", "OUT")]
    new_out: Annotated[str | Path, _other_path("A new or empty folder, or a replay to resume.", "NEW_OUT")]
    _: KW_ONLY
    input: Annotated[str | Path | None, input_path("Where the input is now, if it has moved.", "PATH")] = None


@dataclass(frozen=True)
class SubmitArguments:
    """The arguments of `submit`."""

    spec: Annotated["JobSpec", Option("What `specify` returned.", role="python")]
    _: KW_ONLY
    nodes: Annotated[int, Option("Share the cases among this many tasks, each on one node.", "N", (1, MAX_NODES))] = 1
    partition: Annotated[str | None, Option("As in sbatch.", "NAME")] = None
    account: Annotated[str | None, Option("As in sbatch.", "NAME")] = None
    time: Annotated[str | None, Option("For each task, in any form that Slurm takes.", "HH:MM:SS")] = None
    gpus: Annotated[int, Option("The number for each task.", "N", (0, math.inf))] = 0
    cpus: Annotated[
        int | None, Option("The number for each task. By default 8 a GPU, or a whole node.", "N", (1, math.inf))
    ] = None
    mem: Annotated[str | None, Option("For each task, with a unit, such as 64G. By default 2G a CPU.", "SIZE")] = None
    sbatch: Annotated[Sequence[str], Option("Any other options of sbatch, each on its own.", "--NAME=VALUE")] = ()
    dry_run: Annotated[bool, Option("Only make the scripts. Write and submit nothing.")] = False
