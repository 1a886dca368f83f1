"""The options of `register`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from ..options import SPACING_LIMITS_MM, InterpolationOption, Option, phase_name

Metric = Literal["mi", "correlation"]
Freedom = Literal["rigid", "affine", "deformable"]
_PHASE = "DICOM series to take: a phase such as arterial, or the number of a pass."


@dataclass(frozen=True, kw_only=True)
class Options:
    transform: Annotated[
        Freedom,
        Option("rigid shifts and turns, affine also scales and shears, and deformable follows breathing and posture."),
    ] = "rigid"
    metric: Annotated[
        Metric, Option("For the rigid pose. Mutual information (mi) also holds across contrast phases.")
    ] = "mi"
    patients: Annotated[
        Literal["auto", "same", "different"],
        Option(
            "Scans of different patients may be aligned by their outlines. auto allows that when one fixed scan is "
            "the template for a moving cohort."
        ),
    ] = "auto"
    fixed_phase: Annotated[str | None, Option(f"The fixed {_PHASE}", "NAME", parse=phase_name)] = None
    moving_phase: Annotated[str | None, Option(f"The moving {_PHASE}", "NAME", parse=phase_name)] = None
    spacing: Annotated[
        float | Literal["native"],
        Option(
            "The moved image's voxel size in mm, or native for the fixed scan's own grid.",
            "MM|native",
            SPACING_LIMITS_MM,
        ),
    ] = "native"
    interpolation: InterpolationOption = "linear"
