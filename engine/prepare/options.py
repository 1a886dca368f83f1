"""What the user asks of `prepare`. These are part of the task: no policy can override them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict

from ...storage.errors import UsageError
from ..options import Interpolation, Phase, Spacing, parsed
from ..policy.series import SeriesPreference

Task = Literal["abdomen", "lung", "bone", "mediastinum"]
Intensity = Literal["abdomen_soft_tissue", "abdomen_organ", "lung", "bone", "mediastinum", "global_zscore", "hu"]


def _listed(given: Any) -> tuple[str, ...]:
    words = given.split(",") if isinstance(given, str) else [given] if isinstance(given, int) else given or ()
    return tuple(word for word in (str(word).strip().casefold() for word in words) if word)


Classes = Annotated[tuple[str, ...], BeforeValidator(_listed)]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    task: Task | None = None
    policy: str = "auto"
    """Its name."""
    spacing: Spacing | None = None
    intensity: Intensity | None = None
    interpolation: Interpolation = "linear"
    crop: bool = True
    calibration: bool = True
    phase: Phase | None = None
    all_series: bool = False
    distances: Classes = ()
    instances: Classes = ()

    @property
    def preference(self) -> SeriesPreference:
        return SeriesPreference(self.task, self.phase)

    def under(self, frozen: "Options") -> "Options":
        """The options of a frozen recipe. Of these ones, only those that pick the series may differ from them."""
        given = self.model_dump(exclude_defaults=True)
        for name, value in given.items():
            if name not in ("phase", "all_series") and value != getattr(frozen, name):
                raise UsageError(
                    f"The recipe was made with {name} {getattr(frozen, name)}. Drop that option or --recipe."
                )
        return frozen.model_copy(update=given)

    @staticmethod
    def parse(policy: str = "auto", **given: Any) -> "Options":
        options = parsed(Options, given, policy=policy)
        if options.intensity == "global_zscore" and not options.calibration:
            raise UsageError("global_zscore is a calibration. Drop --no-calibration, or choose another --intensity.")
        return options
