"""Make commands from the arguments classes in `jobs/arguments.py`, and from those of plug-ins."""

from collections.abc import Callable, Sequence
from dataclasses import MISSING
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_origin

import typer

from ...engine import options
from ..spec import arguments_of
from .common import conclude, warm_up


class Given(NamedTuple):
    """What the user typed, as a Python call would give it. Options that were not typed are absent."""

    paths: list[str]
    options: dict[str, Any]


def given(context: Any, arguments: type) -> Given:
    typed = [p for p in _on_command_line(arguments) if context.get_parameter_source(p.name).name != "DEFAULT"]
    paths = [str(context.params[p.name]) for p in typed if p.is_positional]
    return Given(paths, {p.name: context.params[p.name] for p in typed if not p.is_positional})


def command(arguments: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a function the fields of `arguments` as its command line. It receives them as `Given`, its first argument.

    Its other parameters are typer's as usual.
    """

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        own = [p.replace(kind=Parameter.KEYWORD_ONLY) for p in signature(function).parameters.values()][1:]

        def call(**values: Any) -> None:
            function(given(values["context"], arguments), **{p.name: values[p.name] for p in own})

        has_config = "config" in options.parameters(arguments)
        declared = [_for_typer(parameter, has_config) for parameter in _on_command_line(arguments)]
        context = Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context)
        listed = [context, *declared, *(p for p in own if p.name != "context")]
        call.__name__, call.__doc__ = function.__name__, arguments.__doc__
        call.__signature__ = Signature(listed)  # type: ignore
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in listed}
        return call

    return decorate


def job_command(name: str) -> Callable[..., None]:
    def run_job(given: Given) -> None:
        if name in ("prepare", "liver") and "config" not in given.options and given.paths:
            warm_up(given.paths[0], given.options.get("device", "auto"), given.options.get("scheduler"))
        from ..api import run, specify

        conclude(run(specify(name, *given.paths, **given.options)))

    run_job.__name__ = name
    return command(arguments_of(name))(run_job)


def _on_command_line(arguments: type) -> list[options.Parameter]:
    return [parameter for parameter in options.parameters(arguments).values() if parameter.option.role != "python"]


def _for_typer(declared: options.Parameter, has_config: bool) -> Parameter:
    """Typer passes values on as text, so that the command line and Python share one check.

    Where a config file can give the values, nothing is required, and each switch can be turned either way.
    """
    help, metavar, kind = declared.option.help, declared.option.metavar, str | None
    default = None if declared.default in ((), {}, MISSING) else declared.default
    default = Parameter.empty if declared.default is MISSING and not has_config else default
    if declared.is_positional:
        kind, marker = Path | None, typer.Argument(metavar=metavar, help=help)
    elif declared.type is bool:
        kind, marker = bool, typer.Option(*[declared.label] * (not default and not has_config), help=help)
    else:
        help += f" One of {', '.join(declared.choices)}." if metavar == "NAME" and declared.choices else ""
        kind = list[str] | None if get_origin(declared.type) is Sequence else kind
        marker = typer.Option(declared.label, metavar=metavar or "|".join(declared.choices) or "VALUE", help=help)
    return Parameter(declared.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, marker])
