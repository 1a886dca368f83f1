"""Config files: read a command's options from TOML, and write the config.toml that repeats a run."""

import difflib
import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from ..engine.options import Parameter, absolute, by_name, parameters, standard_value
from ..engine.roster import SOURCES_FILE, recorded_inputs
from ..storage.errors import UsageError
from ..storage.files import replacing
from ..storage.output_folder import is_ours
from .spec import arguments_of, job_names

CONFIG_FILE = "config.toml"
MAX_CONFIG_BYTES = 2**20


def configured(job: str, arguments: type, paths: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments by name. Those that were not given come from the file that the keyword `config` names, if any.

    `arguments` is the job's own class, or that of a command such as `inspect`, which takes some of the job's options.
    """
    given = {name: value for name, value in keywords.items() if value is not None}
    if (named := given.pop("config", None)) is None:
        return by_name(arguments, paths, given)
    known, path = parameters(arguments), Path(standard_value(parameters(arguments)["config"], named))
    stated = {name: value for name, value in _read(path, job).items() if name in known}
    recorded = recorded_inputs(path.parent) if is_ours(path.parent) and job != "replay" else {}
    is_elsewhere = any(known[name].option.role == "input" for name in {*stated, *given} & {*known})
    recorded = {name: value for name, value in recorded.items() if name in known and not is_elsewhere}
    without_paths = {name: value for name, value in stated.items() if not known[name].is_positional}
    for defaults in (recorded | stated, stated):
        free = [p for p in known.values() if p.is_positional and p.name not in defaults | given]
        if len(paths) <= len(free) and (len(paths) <= 1 or defaults is stated):
            return by_name(arguments, paths, defaults | given)
    return by_name(arguments, paths, without_paths | given)


def _read(path: Path, job: str) -> dict[str, Any]:
    """The checked values of a file's top level and, overriding those, of its table for this job."""
    known = {name: p for name, p in parameters(arguments_of(job)).items() if p.option.role != "python"}
    del known["config"]
    top = _by_name(path, _load(path))
    commands = {_name(name) for name in job_names()} - {*known}
    tables = {name: top.pop(name)[1] for name in commands & {*top} if isinstance(top[name][1], dict)}
    if tables and not top and _name(job) not in tables:
        raise UsageError(f"{path} has options for {' and '.join(sorted(tables))} only. Add a [{job}] table to it.")
    values = {}
    for name, (key, value) in (top | _by_name(path, tables.get(_name(job), {}))).items():
        if name not in known:
            close = difflib.get_close_matches(name, [*known, *commands], 1)
            remedy = f"Did you mean {close[0]!r}?" if close else "Remove it, or put it in its own command's table."
            raise UsageError(f"{path}: {key!r} is not an option of {job}. {remedy} See 'ctprep {job} --help'.")
        try:
            values[name] = standard_value(known[name], _located(known[name], value, path.parent))
        except UsageError as error:
            raise UsageError(f"{path}, key {key!r}: {error}") from None
    return values


def _load(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            if len(data := file.read(MAX_CONFIG_BYTES + 1)) > MAX_CONFIG_BYTES:
                raise UsageError(f"{path} is larger than 1 MB, so it is no config file. Name a TOML file.")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror}). Check the path after --config.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        remedy = "Write each option once, as in spacing = 1.5 or task = 'abdomen', with text in straight single quotes."
        raise UsageError(f"{path} is not valid TOML: {error}. {remedy}") from None


def _name(key: str) -> str:
    return key.strip().casefold().lstrip("-").replace("-", "_")


def _by_name(path: Path, table: Mapping[str, Any]) -> dict[str, tuple[str, Any]]:
    """Each key as it was written, with its value, by the option's Python name."""
    named: dict[str, tuple[str, Any]] = {}
    for key, value in table.items():
        if (first := named.setdefault(_name(key), (key, value))[0]) != key:
            raise UsageError(f"{path} has both {first!r} and {key!r}, which are one option. Remove one.")
    return named


def _located(parameter: Parameter, value: Any, folder: Path) -> Any:
    """A path is relative to the file. Where an option takes a name or a path, a value is a path if it exists."""
    if not (isinstance(value, str) and value and Path in parameter.types):
        return value
    path = os.path.join(folder, os.path.expanduser(value))
    return path if parameter.option.parse is absolute or os.path.exists(path) else value


def write_config(root: Path, job: str, settings: Mapping[str, Any], has_recipe: bool) -> None:
    """Write the settings of run.json as config.toml. With `has_recipe`, it names its own folder as the recipe."""
    options = {name: value for name, value in settings.items() if _fits_toml(value)}
    header = (
        f"# To repeat this run: ctprep {job} --config OUT/{CONFIG_FILE} NEW_OUT\n"
        f"# Paths may name patients, so the input is only in {SOURCES_FILE}. For other input, give all the paths.\n"
    )
    text = tomli_w.dumps({job: options | ({"recipe": "."} if has_recipe else {})})
    with replacing(root / CONFIG_FILE) as temporary:
        temporary.write_text(header + text, "utf-8", "backslashreplace")


def _fits_toml(value: Any) -> bool:
    """TOML has no null, and an option that is not set is left out."""
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return value is not None and all(map(_fits_toml, inner))
