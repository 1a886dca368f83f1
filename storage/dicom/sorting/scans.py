"""Turn the frames of one series into scans: its volumes, and what is set aside with the reason."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...cases import SetAside, Traits
from ...errors import CaseError, Category, Doubt
from ...files import digest
from ...grid import Array
from ...volume import check_grid
from ..index import Listing
from ..parts import Part
from ..pixels import IN_PLACE, check_decoder
from ..privacy import name_file
from ..series import Series, blaming
from . import losses, passes, stacks
from .phases import with_phases

_REMEDIES: dict[Category, str] = {
    "missing_metadata": "Export the series again, without removing its geometry or rescale tags.",
    "conversion_failure": "Export the series again as plain 16-bit CT.",
}
_MOST = 0.8
_USUAL_KEV = (60, 80)
"""Monoenergetic images in this range have about the HU of a conventional scan."""
_WHOLE_SERIES = "Add a whole CT series of this study."


def scans_of(listing: Listing, frames: Array, subject: str) -> list[Series | SetAside]:
    """In the order of acquisition. A series that holds no volume gives one scan, set aside."""
    try:
        found = list(_scans(listing, frames, subject))
    except CaseError as problem:
        return [_set_aside(listing, frames, problem)]
    volumes = iter(with_phases([s for s in found if isinstance(s, Series)], listing.parts[frames["part"][0]]))
    return [next(volumes) if isinstance(scan, Series) else scan for scan in found]


def _set_aside(listing: Listing, frames: Array, problem: CaseError) -> SetAside:
    return SetAside(problem, tuple(Path(listing.path(file)) for file in np.unique(frames["file"])))


def _scans(listing: Listing, frames: Array, subject: str) -> Iterator[Series | SetAside]:
    parts = listing.parts
    unplaced = frames["damaged"] & np.isnan(frames["position"][:, 0])
    copied = np.isin(frames["uid"], frames["uid"][~frames["damaged"] & (frames["uid"] != 0)])
    _check_intact(listing, frames[unplaced & ~copied], subject)
    frames = frames[~unplaced]
    objections = [parts[number].objection for number in frames["part"].tolist()]
    for frame, objection in zip(frames, objections, strict=True):
        if objection and objection[1] in _REMEDIES:  # a slice of the volume, which must not just be left out
            where = f"{subject}, {name_file(listing.path(frame['file']))}"
            raise CaseError(where, objection[0], _REMEDIES[objection[1]], objection[1])
    if all(objections):
        cause, category = Counter(filter(None, objections)).most_common(1)[0][0]
        raise CaseError(subject, cause, _WHOLE_SERIES, category)
    images = frames[[objection is None for objection in objections]]
    if images["bare"].all():
        raise CaseError(subject, "its pixels are a mask's, not HU", _WHOLE_SERIES, "excluded_candidate")
    unique = [passes.drop_copies(plane, parts) for plane in passes.by_plane(images, parts)]
    found = [
        (stack, copies)
        for plane, copies in unique
        for stack in passes.split(passes.drop_key_images(plane, parts), parts)
    ]
    volumes = [(stack, copies) for stack, copies in found if _is_volume(stack)]
    if not volumes:
        _check_intact(listing, found[0][0], subject)
        raise CaseError(subject, _why_flat([s for s, _ in found]), _WHOLE_SERIES, "excluded_candidate")
    left = Counter(objection[0].removeprefix("it ") for objection in objections if objection)
    left["does not belong to a stack of slices"] = sum(len(s) for s, _ in found if not _is_volume(s))
    notes = [f"left out {count} of its images, as each {why}" for why, count in left.items() if count]
    if count := sum(len(plane) for plane, _ in unique) - sum(len(s) for s, _ in found):
        notes.append(
            f"left out {count} of its images, as each repeats a position or may belong to either of two passes"
        )
    numbered, own_parts = np.concatenate([plane for plane, _ in unique]), _parts(listing, frames)
    for order, (stack, copies) in enumerate(volumes, 1):
        name = subject if len(volumes) == 1 else f"{subject}, pass {order} of {len(volumes)}"
        try:
            _check_intact(listing, stack, name)
            elsewhere = numbered["place"][~np.isin(_identity(numbered), _identity(stack))]
            told = notes + _shortfall(stack, [other for other, _ in volumes], stacks.normal(listing.part(stack[0])))
            losses.check_concatenations(_parts(listing, stack), own_parts)
            yield _series(listing, stack, copies, elsewhere, name, told, order if len(volumes) > 1 else None)
        except (stacks.NotAVolume, losses.SlicesMissing) as error:
            yield _set_aside(listing, stack, CaseError(name, str(error), "Export the whole series again."))
        except CaseError as problem:
            yield _set_aside(listing, stack, problem)


def _parts(listing: Listing, frames: Array) -> list[Part]:
    return [listing.parts[number] for number in np.unique(frames["part"]).tolist()]


def _shortfall(stack: Array, volumes: list[Array], upward: Array) -> list[str]:
    own, whole = (np.ptp(frames["position"] @ upward) for frames in (stack, np.concatenate(volumes)))
    doubt = Doubt(f"it covers {own:.0f} of the series' {whole:.0f} mm; --all-series keeps every pass")
    return [doubt] if own < _MOST * whole else []


def _remarks(parts: list[Part], kev: float | None) -> Iterator[str]:
    """What the headers of a stack say that its user should know."""
    if any(part.lossy for part in parts):
        yield Doubt("its pixels went through lossy compression")
    if kev and not _USUAL_KEV[0] <= kev <= _USUAL_KEV[1]:
        yield Doubt(f"it is a monoenergetic image at {kev:g} keV, so its HU are not those of a conventional scan")
    elif kev is not None:
        yield "it was computed from spectral data"
    if (count := len({part.series for part in parts})) > 1:
        yield f"its slices have {count} series UIDs, and were joined by their series number and positions"
    elif (count := len({part.study for part in parts})) > 1:
        yield f"its slices have {count} study UIDs, and were joined by their series UID"


def _is_volume(stack: Array) -> bool:
    return len(stack) >= stacks.MIN_SLICES and np.ptp(stack["position"], axis=0).max() > stacks.SAME_POSITION_MM


def _why_flat(found: list[Array]) -> str:
    if len(found) > 1:
        return f"its {sum(map(len, found))} images do not form a stack of parallel slices, so it is not a volume"
    if (count := len(found[0])) >= stacks.MIN_SLICES:
        return f"its {count} images lie at one position, as in bolus monitoring, so it is not a volume"
    return f"it has only {'one slice' if count == 1 else 'two slices'}, so it is not a volume"


def _check_intact(listing: Listing, frames: Array, subject: str) -> None:
    for file in frames["file"][frames["damaged"]][:1].tolist():
        with blaming(listing.path(file), subject):
            Path(listing.path(file)).open("rb").close()
            raise EOFError


def _series(
    listing: Listing, stack: Array, copies: Array, elsewhere: Array, subject: str, notes: list[str], order: int | None
) -> Series:
    copies = copies[np.isin(_identity(copies[:, 0]), _identity(stack))]
    used = np.concatenate([stack, copies[:, 1]])
    encodings = {}
    for number, first in zip(*np.unique(used["part"], return_index=True), strict=True):
        encodings[int(number)] = encoding = listing.parts[number].encoding
        assert encoding is not None
        with blaming(listing.path(used["file"][first]), subject):
            check_decoder(encoding)
    unscaled = np.isnan(stack["intercept"])
    lacking = (unscaled & np.nan_to_num(stack["intercept"]).any()) | (stack["slope"] == 0)
    lacking |= np.isnan(stack["slope"]) & (np.nan_to_num(stack["slope"], nan=1) != 1).any()
    for file in stack["file"][lacking][:1].tolist():
        where, cause = (
            f"{subject}, {name_file(listing.path(file))}",
            "it has no valid RescaleSlope or RescaleIntercept",
        )
        raise CaseError(where, cause, _REMEDIES["missing_metadata"], "missing_metadata")
    steps = np.diff(stack["position"] @ stacks.normal(listing.part(stack[0])))
    for n in np.flatnonzero(steps <= stacks.SAME_POSITION_MM)[:1].tolist():
        names = " and ".join(name_file(listing.path(file)) for file in stack["file"][n : n + 2])
        cause = f"different images lie at one position, and nothing in their headers sorts them into volumes: {names}"
        raise CaseError(subject, cause, "Remove the one that does not belong, or export each phase as its own series.")
    grid, remarks = stacks.grid_of(stack, listing.parts, elsewhere)
    part = listing.parts[stack["part"][len(stack) // 2]]
    lossy = any(listing.parts[number].lossy for number in encodings)
    remarks += [f"dropped {len(copies)} exact copies of slices"] * bool(len(copies))
    remarks += _remarks(_parts(listing, stack), part.kev)
    traits = Traits(
        key=part.series[:6] + (f"-{order}" if order else ""),
        content=digest(repr([grid, *(stack[field].tolist() for field in ("sample", "slope", "intercept"))])),
        order=order,
        original=part.original and not lossy,
        thickness=part.thickness or None,
        filter=part.filter,
        regions=part.regions,
        kev=part.kev,
        maker=part.maker,
        kvp=part.kvp,
        kernel=part.kernel,
        held_bytes=2 * any(e.frames > 1 and e.syntax not in IN_PLACE for e in encodings.values()),
    )
    paths = {file: listing.path(file) for file in used["file"].tolist()}
    notes = [type(note)(f"{subject}: {note}") for note in (*notes, *remarks)]
    return Series(
        subject,
        paths,
        encodings,
        stack,
        copies,
        check_grid(grid, subject),
        tuple(notes),
        traits,
        stacks.tolerance_mm(stack, listing.parts),
    )


def _identity(frames: Array) -> Array:
    return frames["file"].astype(np.int64) << 32 | frames["frame"]
