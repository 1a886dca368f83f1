"""The patterns of --images and --masks, such as "{case}/seg/{structure}.nii.gz"."""

import re
from collections.abc import Iterable
from dataclasses import replace

from ..cases import volume_stem, voxels_show
from ..errors import UsageError
from .naming import composed
from .pairing import File, Owner

_WILDCARDS = {"**/": "(?:[^/]+/)*", "*": "[^/]*", "?": "[^/]"}


def select(images: str | None, masks: str | None, owners: list[Owner], found: list[File]) -> list[File]:
    """Name the `owners` that `images` matches, and mark the others as unwanted. Returns the masks to pair."""
    if images is not None:
        pattern = _compile("--images", images)
        owners += [Owner(file) for file in found if _match(pattern, file) and voxels_show(file.path) == "ct"]
        for owner in owners:
            owner.is_wanted = owner.is_named = bool(match := _match(pattern, owner.file, bool(owner.scan)))
            owner.name, owner.file = (
                (match[1], replace(owner.file, stem=match[1])) if match else (owner.name, owner.file)
            )
        _check("--images", images, any(owner.is_wanted for owner in owners))
    scans = {owner.file.path for owner in owners if owner.is_wanted}
    found = [file for file in found if file.path not in scans]
    if masks is None:
        return found
    pattern = _compile("--masks", masks, (owner.name for owner in owners))
    matches = {file: match.groupdict() for file in found if (match := _match(pattern, file))}
    _check("--masks", masks, bool(matches))
    return [File(f.path, (m["case"],), m.get("structure", ""), f.subject, is_stated=True) for f, m in matches.items()]


def _compile(option: str, text: str, cases: Iterable[str] = ()) -> re.Pattern[str]:
    """Where {case} could end at several places, one of the known `cases` goes first, and then a number."""
    parts = re.split(r"(\{[^{}]*\}|\*\*/|[*?])", composed(text).replace("\\", "/").removeprefix("./").rstrip("/"))
    known = "|".join([*map(re.escape, sorted(set(cases), key=len, reverse=True)), r"[^/]*?\d", "[^/]+?"])
    fields = {"{case}": rf"(?:{known})(?!(?<=\d)\d)"} | ({"{structure}": "[^/]+?"} if option == "--masks" else {})
    if "{case}" not in parts or any(part not in fields | _WILDCARDS for part in parts[1::2]):
        raise UsageError(f"{option} '{text}' must hold {{case}}, and may hold * and, for masks, {{structure}}.")
    source = ""
    for n, part in enumerate(parts):
        group = f"(?P={part[1:-1]})" if part in parts[:n] else f"(?P<{part[1:-1]}>{fields.get(part)})"
        source += _WILDCARDS.get(part, group) if n % 2 else re.escape(part)
    return re.compile(source + r"(?:\.nii\.gz|\.[a-z]+)" * (not volume_stem(f"x{text}")), re.IGNORECASE)


def _match(pattern: re.Pattern[str], file: File, is_dicom: bool = False) -> re.Match[str] | None:
    """DICOM is matched by any of its folders."""
    parts = [*file.folders, composed(file.path.name)]
    folders = ["/".join(parts[:n]) + ".dicom" for n in range(len(parts), 0, -1) if is_dicom or file.path.is_dir()]
    return next(filter(None, map(pattern.fullmatch, folders or ["/".join(parts)])), None)


def _check(option: str, text: str, is_used: bool) -> None:
    if not is_used:
        kind = "scan" if option == "--images" else "mask"
        raise UsageError(f"{option} '{text}' matches no {kind}. Write it as a path relative to INPUT, in quotes.")
