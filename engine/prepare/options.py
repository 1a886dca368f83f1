"""The options of `prepare`. No policy can override them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from ...storage.errors import UsageError
from ..options import SPACING_LIMITS_MM, InterpolationOption, Option, phase_name, settings
from ..policy.rules import Policy

if TYPE_CHECKING:
    from ..policy.series import SeriesPreference

Task = Literal["abdomen", "lung", "bone", "mediastinum"]
Intensity = Literal["abdomen_soft_tissue", "abdomen_organ", "lung", "bone", "mediastinum", "global_zscore", "hu"]


def _listed(given: Any) -> tuple[str, ...]:
    words = given.split(",") if isinstance(given, str) else [given] if isinstance(given, int) else given
    return tuple(word for word in (str(word).strip().casefold() for word in words) if word)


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
        float | Literal["native"] | None,
        Option(
            "The voxel size in mm, or native to keep each scan's. By default the policy chooses.",
            "MM|native",
            SPACING_LIMITS_MM,
        ),
    ] = None
    intensity: Annotated[
        Intensity | None,
        Option("How HU are mapped; hu leaves them as they are. By default the policy chooses.", "NAME"),
    ] = None
    interpolation: InterpolationOption = "linear"
    crop: Annotated[bool, Option("Crop to the body and the labels.")] = True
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
    all_series: Annotated[bool, Option("Make a case of every eligible DICOM series, not just the best.")] = False
    orientation: Orientation = None
    distances: Annotated[
        Sequence[str] | str,
        Option("Also store signed distance maps, in mm, of these classes.", "CLASS,...", parse=_listed),
    ] = ()
    instances: Annotated[
        Sequence[str] | str,
        Option("Also store the numbered connected pieces of these classes.", "CLASS,...", parse=_listed),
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
