"""The options of `prepare`. No policy can override them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Literal

from ...storage.errors import UsageError
from ..options import SPACING_LIMITS_MM, InterpolationOption, Option, phase_name, settings
from ..policy.rules import Policy
from .parsing import parse_channels, parse_labels, parse_spacing, parse_window, words

if TYPE_CHECKING:
    from ..policy.series import SeriesPreference

Task = Literal["abdomen", "lung", "bone", "mediastinum"]
Registration = Literal["none", "rigid", "affine", "deformable"]
Intensity = Literal["abdomen_soft_tissue", "abdomen_organ", "lung", "bone", "mediastinum", "global_zscore", "hu"]


def _axis_code(given: str) -> str:
    code = str(given).strip().upper()
    if sorted("LRPASI".find(letter) // 2 for letter in code) != [0, 1, 2]:
        raise UsageError(f"{given!r} is not an orientation. Give L or R, P or A, and S or I in the order of the axes.")
    return code


Orientation = Annotated[
    str | None,
    Option(
        "For volume files that state no orientation: where their three axes point, fastest first, such as LPS or RAS.",
        "CODE",
        parse=_axis_code,
        only_admits=True,
    ),
]


@dataclass(frozen=True, kw_only=True)
class Options:
    task: Annotated[
        Task | None, Option("What will be segmented. It guides the choice of series, spacing and intensity.", "NAME")
    ] = None
    policy: Annotated[
        str | Policy,
        Option(
            "What makes those choices: auto, fixed, expert, statistical, llm, or your own as module:name.",
            "NAME",
            parse=lambda given: given,  # `find_policy` checks it, except in a replay, which needs only its name
        ),
    ] = "auto"
    spacing: Annotated[
        float | str | Sequence[float] | None,
        Option(
            "The voxel size in mm: one number, or left-right, front-back and head-foot, as in 0.8x0.8x2.5. median is "
            "nnU-Net's rule, and native keeps each scan's. By default the policy chooses.",
            "MM|XxYxZ|median|native",
            SPACING_LIMITS_MM,
            parse=parse_spacing,
        ),
    ] = None
    intensity: Annotated[
        Intensity | None,
        Option("How HU are mapped; hu leaves them as they are. By default the policy chooses.", "NAME"),
    ] = None
    window: Annotated[
        str | Sequence[float] | Sequence[Sequence[float]] | None,
        Option(
            "Your own map in place of --intensity: the lowest and highest HU, as in -100,240, or HU:VALUE knots, as "
            "in -1000:0,-100:0.2,250:1.",
            "LOW,HIGH",
            parse=parse_window,
        ),
    ] = None
    labels: Annotated[
        str | Sequence[str | int] | Mapping[str, str | int | Sequence[str | int]] | None,
        Option(
            "The classes to keep, numbered from 1 in this order. Each is made of values, names or patterns, as in "
            "liver=1,tumor=2+5 or 'liver,tumor=livertumor*'.",
            "NAME=LABEL+...,...",
            parse=parse_labels,
        ),
    ] = None
    interpolation: InterpolationOption = "linear"
    crop: Annotated[bool, Option("Crop to the body and the labels.")] = True
    crop_to: Annotated[
        Sequence[str] | str, Option("Crop to these classes, not to the body.", "CLASS,...", parse=words)
    ] = ()
    margin: Annotated[float, Option("What --crop-to keeps on every side, in mm.", "MM", (0, 1000))] = 0.0
    calibration: Annotated[bool, Option("Standardise by the training foreground's mean and SD.")] = True
    phase: Annotated[
        str | None,
        Option(
            "Take only DICOM series of this phase: non_contrast, arterial, late_arterial, portal_venous, delayed, "
            "or the number of a pass within a series.",
            "NAME",
            parse=phase_name,
        ),
    ] = None
    channels: Annotated[
        Sequence[str] | str,
        Option(
            "Store these scans of each case on the first one's grid: DICOM phases, as in portal_venous,arterial; pet; "
            "a manifest's columns; or nnU-Net's channels, all of which are taken by default.",
            "NAME,...",
            parse=parse_channels,
        ),
    ] = ()
    transform: Annotated[
        Registration | None,
        Option("How CT channels are registered to the first. By default deformable, but none for nnU-Net's."),
    ] = None
    all_series: Annotated[bool, Option("Make a case of every eligible DICOM series, not just the best.")] = False
    orientation: Orientation = None
    distances: Annotated[
        Sequence[str] | str,
        Option("Also store signed distance maps, in mm, of these classes.", "CLASS,...", parse=words),
    ] = ()
    instances: Annotated[
        Sequence[str] | str,
        Option("Also store the numbered connected pieces of these classes.", "CLASS,...", parse=words),
    ] = ()
    llm_url: Annotated[str | None, Option("For the llm policy: an OpenAI-compatible endpoint.", "URL", role="run")] = (
        None
    )
    llm_model: Annotated[
        str | None, Option("For the llm policy: the model's name. Any key goes in CTPREP_LLM_KEY.", "NAME", role="run")
    ] = None

    def __post_init__(self) -> None:
        if self.intensity == "global_zscore" and not self.calibration:
            raise UsageError("global_zscore is a calibration. Drop --no-calibration, or choose another --intensity.")
        if self.window and self.intensity:
            raise UsageError("--window and --intensity both say how HU are mapped. Drop one.")
        if self.channels and self.all_series:
            raise UsageError("--channels makes one case of a study's series, and --all-series one of each. Drop one.")
        if self.crop_to and not self.crop:
            raise UsageError("--crop-to does not go with --no-crop. Drop one.")
        if self.margin and not self.crop_to:
            raise UsageError("--margin belongs to --crop-to. Name the class to crop to, as in --crop-to liver.")

    @property
    def preference(self) -> "SeriesPreference":
        from ..policy.series import SeriesPreference

        return SeriesPreference(self.task, self.phase)

    def under(self, frozen: "Options") -> "Options":
        """The options of a frozen recipe. Of these ones, only those on reading the input may differ from them."""
        given = {name: getattr(self, name) for name in settings(self) if getattr(self, name) != getattr(Options, name)}
        for name, value in given.items():
            if name not in ("phase", "all_series", "orientation") and value != getattr(frozen, name):
                raise UsageError(
                    f"The recipe was made with {name} {getattr(frozen, name)}. Drop that option or --recipe."
                )
        return replace(frozen, **given)
