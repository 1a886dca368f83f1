"""How an option is declared and checked, and the options that several jobs share.

An option is a field of a dataclass, annotated with `Option`. The command line, the Python signature, its docstring
and the JSON schema are all made from that field. `ctprep --help` imports this module and every `options.py`, so they
must not import NumPy, pydantic or anything else that is slow to load.
"""

import inspect
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

from ..storage.errors import UsageError

Options = TypeVar("Options")
Result = TypeVar("Result")
P = ParamSpec("P")


@dataclass(frozen=True)
class Option:
    """What users are told about a field, and how its value is checked."""

    help: str = ""
    """One or two sentences, with the unit."""
    metavar: str | None = None
    """The placeholder in --help. By default, the choices of a Literal."""
    limits: tuple[float, float] | None = None
    """The least and the greatest number allowed."""
    parse: Callable[[Any], Any] | None = None
    """Replaces the check by type. It returns the value in its standard form, and must accept that form too."""
    role: Literal["setting", "input", "run", "python"] = "setting"
    """A setting affects the results, and is recorded in run.json. An input is a path, recorded only in sources.csv.
    "run" is not recorded. "python" is a live object, which the command line and a job specification cannot hold."""
    only_admits: bool = False
    """Whether giving it for the first time changes no result and only admits more cases, so needs no --overwrite."""


class Parameter(NamedTuple):
    """One field of an options class."""

    name: str
    type: Any
    default: Any
    """`dataclasses.MISSING` if it is required."""
    is_positional: bool
    option: Option

    @property
    def types(self) -> tuple[Any, ...]:
        return get_args(self.type) if get_origin(self.type) in (Union, UnionType) else (self.type,)

    @property
    def choices(self) -> list[str]:
        return [word for member in self.types if get_origin(member) is Literal for word in get_args(member)]

    @property
    def label(self) -> str:
        """Its name on the command line."""
        return self.name.upper() if self.is_positional else f"--{self.name.replace('_', '-')}"


@cache
def parameters(options: type) -> dict[str, Parameter]:
    """The fields of an options class by name: the positional ones, then the settings, then the rest."""
    found = []
    for field in fields(options):
        hint = get_type_hints(options, include_extras=True)[field.name] if isinstance(field.type, str) else field.type
        bare, *extras = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        option = next((extra for extra in extras if isinstance(extra, Option)), Option())
        default = field.default if field.default_factory is MISSING else field.default_factory()
        found.append(Parameter(field.name, bare, default, not field.kw_only, option))
    found.sort(key=lambda p: 0 if p.is_positional else 1 + ("input", "setting", "run", "python").index(p.option.role))
    return {parameter.name: parameter for parameter in found}


def standardised(options: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """Check each given value, and return them in their standard forms. None counts as not given, and is left out."""
    known = parameters(options)
    if unknown := [name for name in given if name not in known]:
        raise UsageError(f"There is no option {unknown[0]!r}. Choose from {', '.join(known)}.")
    values = {name: standard_value(known[name], value) for name, value in given.items() if value is not None}
    if missing := [p.label for p in known.values() if p.default is MISSING and p.name not in values]:
        raise UsageError(f"Give {' and '.join(missing)}.")
    return values


def checked(options: type[Options], given: Mapping[str, Any]) -> Options:
    """An instance of an options class, from values as a user gives them. Raises UsageError for a bad one."""
    return options(**standardised(options, given))


def recorded(options: type[Options], stored: Mapping[str, Any]) -> Options:
    """An instance of an options class, from the options in a run.json, which may have others too."""
    return checked(options, {name: value for name, value in stored.items() if name in parameters(options)})


def settings(options: Any) -> dict[str, Any]:
    """The options that affect the results, as JSON."""
    names = (name for name, parameter in parameters(type(options)).items() if parameter.option.role == "setting")
    return json.loads(json.dumps({name: getattr(options, name) for name in names}))


def narrowed(options: object, base: type[Options]) -> Options:
    """The part of `options` that its base class declares."""
    return base(**{name: getattr(options, name) for name in parameters(base)})


def by_name(arguments: type, paths: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Name the positional arguments: they fill, in order, the places that no keyword has taken.

    A class can narrow those with a static method `places`.
    """
    places = [p.name for p in parameters(arguments).values() if p.is_positional and keywords.get(p.name) is None]
    if choose := getattr(arguments, "places", None):
        places = choose(places, len(paths), keywords)
    if len(paths) > len(places):
        usage = " ".join(p.label for p in parameters(arguments).values() if p.is_positional)
        raise UsageError(f"There are too many paths. Give {usage}.")
    return {**keywords, **dict(zip(places, paths, strict=False))}


def takes(arguments: Callable[P, object]) -> Callable[[Callable[..., Result]], Callable[P, Result]]:
    """Give a function the signature of an arguments class, and list the arguments in its docstring."""

    def decorate(function: Any) -> Any:
        assert isinstance(arguments, type)
        listed, lines = [], ["Args:"]
        for parameter in parameters(arguments).values():
            kind = (
                inspect.Parameter.POSITIONAL_OR_KEYWORD if parameter.is_positional else inspect.Parameter.KEYWORD_ONLY
            )
            default = inspect.Parameter.empty if parameter.default is MISSING else parameter.default
            listed.append(inspect.Parameter(parameter.name, kind, default=default, annotation=parameter.type))
            lines.append(f"    {parameter.name}: {parameter.option.help}")
        function.__signature__ = inspect.Signature(listed, return_annotation=function.__annotations__["return"])
        text, prompt, example = (inspect.getdoc(function) or "").partition(">>>")
        function.__doc__ = "\n".join([text, *lines, "", prompt + example])
        return function

    return decorate


def json_schema(options: type) -> dict[str, Any]:
    """The JSON Schema of a mapping that `checked` accepts."""
    from pydantic import TypeAdapter

    properties = {}
    for parameter in (p for p in parameters(options).values() if p.option.role != "python"):
        entry = TypeAdapter(_json_type(parameter)).json_schema() | {"description": parameter.option.help}
        limits = zip(("minimum", "maximum"), parameter.option.limits or (), strict=False)
        entry |= {name: limit for name, limit in limits if math.isfinite(limit)}
        entry |= {} if parameter.default is MISSING else {"default": json.loads(json.dumps(parameter.default))}
        properties[parameter.name] = entry
    required = [name for name, entry in properties.items() if "default" not in entry]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _json_type(parameter: Parameter) -> Any:
    """Its type, without the functions and objects that only Python can give."""
    plain = (t for t in parameter.types if get_origin(t) is not Callable and not getattr(t, "_is_protocol", False))
    return Union[tuple(plain)]  # noqa: UP007  # type: ignore


def standard_value(parameter: Parameter, given: Any) -> Any:
    """One value in its standard form. Raises UsageError if the option does not take it."""
    from pydantic import TypeAdapter

    option = parameter.option
    if option.role == "python":
        return given
    try:
        if isinstance(given, bool) and bool not in parameter.types:
            raise TypeError  # pydantic would take it for 0 or 1
        word = given.strip().casefold() if parameter.choices and isinstance(given, str) else given
        value = option.parse(given) if option.parse else TypeAdapter(_json_type(parameter)).validate_python(word)
        if not (option.limits and isinstance(value, int | float)) or option.limits[0] <= value <= option.limits[1]:
            return value
    except UsageError:
        raise
    except (ValueError, TypeError):
        pass
    raise UsageError(f"{given!r} is not a valid {parameter.name}. {parameter.label} takes {_expected(parameter)}.")


def _expected(parameter: Parameter) -> str:
    low, high = parameter.option.limits or (-math.inf, math.inf)
    span = f" from {low:,g} to {high:,g}" if high < math.inf else f" of at least {low:,g}" if low > -math.inf else ""
    words = {int: f"a whole number{span}", float: f"a number{span}", bool: "true or false", NoneType: ""}
    others = (words.get(t, parameter.option.metavar or "text") for t in parameter.types if get_origin(t) is not Literal)
    *first, last = dict.fromkeys([*filter(None, others), *parameter.choices])
    return f"{', '.join(first)} or {last}" if first else last


def absolute(path: str | os.PathLike[str]) -> str:
    """A path that means the same from any working directory."""
    if not os.fspath(path):  # such as an unset shell variable
        raise ValueError
    return os.path.abspath(path)


def phase_name(given: str | int) -> str:
    from .policy.series import parse_phase

    return parse_phase(str(given))


SPACING_LIMITS_MM = (0.01, 50)
Interpolation = Literal["linear", "cubic"]
InterpolationOption = Annotated[Interpolation, Option("For the image. Labels are always one-hot linear.")]
