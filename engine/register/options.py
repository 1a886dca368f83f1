"""What the user asks of `register`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ...storage.errors import UsageError
from ..series import parse_phase
from .alignment import Metric

Phase = Annotated[str, BeforeValidator(lambda given: parse_phase(str(given)))]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    metric: Metric = "mi"
    patients: Literal["auto", "same", "different"] = "auto"
    """The job settles "auto" before any case runs."""
    fixed_phase: Phase | None = None
    moving_phase: Phase | None = None
    spacing: Annotated[float, Field(ge=0.01, le=50)] | Literal["native"] = "native"
    interpolation: Literal["linear", "cubic"] = "linear"

    @staticmethod
    def parse(**given: Any) -> "Options":
        try:
            return Options(**{k: v.strip().casefold() if isinstance(v, str) else v for k, v in given.items()})  # type: ignore
        except ValidationError as error:
            first = error.errors()[0]
            if isinstance(cause := first.get("ctx", {}).get("error"), UsageError):
                raise cause from None
            name = first["loc"][0]
            expected = "Give millimetres from 0.01 to 50, or 'native'" if name == "spacing" else first["msg"]
            raise UsageError(f"{first['input']!r} is not a valid value for --{name}. {expected}.") from None
