"""What makes a surface admissible."""

from pydantic import BaseModel, ConfigDict

from .options import Options

TOLERANCE_MM = 0.05
METHOD = 2
"""Stored with each plan, so that a replay measures it as it was measured.

Method 1 planned for fragments, followed no vessels, and sealed a vessel of any size in three steps.
"""


class Rules(BaseModel):
    model_config = ConfigDict(frozen=True)

    margin_mm: float = Options.margin
    min_remnant_percent: float = Options.min_remnant

    @staticmethod
    def of(options: Options) -> "Rules":
        return Rules(margin_mm=options.margin, min_remnant_percent=options.min_remnant)

    @property
    def least_margin_mm(self) -> float:
        return round(self.margin_mm - TOLERANCE_MM, 6)
