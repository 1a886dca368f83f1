"""Options that several jobs take, and checking what the user gave for them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from ..storage.errors import UsageError
from .policy.series import parse_phase

Model = TypeVar("Model", bound=BaseModel)

Interpolation = Literal["linear", "cubic"]
Phase = Annotated[str, BeforeValidator(lambda given: parse_phase(str(given)))]
Spacing = Annotated[float, Field(ge=0.01, le=50)] | Literal["native"]


def parsed(model: type[Model], given: Mapping[str, Any], **verbatim: Any) -> Model:
    """The `given` words may be in any letter case."""
    words = {name: value.strip().casefold() if isinstance(value, str) else value for name, value in given.items()}
    try:
        return model.model_validate(words | verbatim)
    except ValidationError as error:
        first = error.errors()[0]
        if isinstance(cause := first.get("ctx", {}).get("error"), UsageError):
            raise cause from None
        name = first["loc"][0]
        expected = "Give millimetres from 0.01 to 50, or 'native'" if name == "spacing" else first["msg"]
        raise UsageError(f"{first['input']!r} is not a valid {name}. {expected}.") from None
