"""What the user asks of `register`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from ..options import Interpolation, Phase, Spacing
from .alignment import Metric


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    metric: Metric = "mi"
    patients: Literal["auto", "same", "different"] = "auto"
    """The job settles "auto" before any case runs."""
    fixed_phase: Phase | None = None
    moving_phase: Phase | None = None
    spacing: Spacing = "native"
    interpolation: Interpolation = "linear"
