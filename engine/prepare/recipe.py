"""Choose a cohort's recipe: the spacing, intensity map and label values that all its cases share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict

from ...storage.cases import Dataset, number_structures
from ...storage.errors import UsageError
from ..flow import Inspection
from ..options import settings
from ..policy.guard import Catalog, Choice
from .intensity import PROFILES, Calibration, Foreground, Knots
from .options import Options

FIXED_SPACING_MM = 1.5
PATCH_MM = 144
PATCH_MULTIPLE = 16
_SPACING_LIMITS_MM = {"abdomen": (0.8, 2.0), None: (0.7, 2.0)}
_OTHER_TASKS_MM = (0.7, 1.5)
_MICRO_CT_MM = 0.2001
_MICRO_CT_PATCH = 128
_RENUMBER = "Renumber the labels, or make a new recipe: give --overwrite or another OUT, and no --recipe."


class Recipe(BaseModel):
    model_config = ConfigDict(frozen=True)

    spacing: float | Literal["native"]
    intensity: str
    knots: Knots | None
    """(HU, stored value), calibration included. None stores plain HU."""
    calibration: Calibration | None
    interpolation: Literal["linear", "cubic"]
    crop: bool
    classes: dict[int, str]
    """The names of label values."""
    structures: dict[str, int]
    """The label value of each structure that comes as a binary mask."""
    distances: tuple[int, ...] = ()
    """The classes that get a signed distance map."""
    instances: tuple[int, ...] = ()
    map_values: int = 0
    """The highest value that is reserved for label maps. Structures that come as binary masks follow it."""

    @property
    def settings(self) -> dict[str, Any]:
        """Everything but the classes, which more cases may add to."""
        return self.model_dump(mode="json", exclude={"classes", "structures"})

    def extended(self, dataset: Dataset) -> "Recipe":
        """The recipe for a data set with more cases. Known classes keep their values, and new structures follow."""
        known = {name.casefold(): value for value, name in self.classes.items()}
        for value, name in dataset.classes.items():
            if known.get(name.casefold(), value) != value:
                cause = f"'{name}' is label {value} here, and {known[name.casefold()]} in the recipe."
                raise UsageError(f"{cause} {_RENUMBER}")
            if self.classes.get(value, name).casefold() != name.casefold():
                cause = f"Label {value} is '{name}' here, and '{self.classes[value]}' in the recipe."
                raise UsageError(f"{cause} {_RENUMBER}")
        names = {**dataset.classes, **self.classes}
        added = number_structures(dataset.structure_values(), names, max(self.map_values, dataset.map_values))
        return self.model_copy(update={"classes": class_names(names, added), "structures": self.structures | added})


@dataclass
class Profile:
    """The spacings and foreground intensities of the training cases, from which the recipe is chosen."""

    spacings: list[list[float]] = field(default_factory=list)
    labelled: Foreground = field(default_factory=lambda: Foreground("labels"))
    unlabelled: Foreground = field(default_factory=lambda: Foreground("body"))

    def add(self, survey: Mapping[str, Any]) -> None:
        self.spacings.append(survey["spacing"])
        if "histogram" in survey:
            (self.labelled if survey["labelled"] else self.unlabelled).add(*survey["histogram"])

    def add_unless_held_out(self, surveys: Sequence[tuple[str, Mapping[str, Any]]]) -> None:
        """Given splits and surveys, add the training cases of which no other split has a copy, if that leaves any."""
        held_out = {survey.get("voxels") for split, survey in surveys if split != "train"} - {None}
        training = [survey for split, survey in surveys if split == "train"]
        clean = [survey for survey in training if survey.get("voxels") not in held_out]
        for survey in clean if clean or self.spacings else training:
            self.add(survey)

    @property
    def foreground(self) -> Foreground:
        return self.labelled if self.labelled.cases else self.unlabelled

    def summary(self) -> dict[str, Any]:
        """Percentiles over the cohort. They say nothing of one case, so a policy may see them."""
        summary: dict[str, Any] = {"training_cases": len(self.spacings)}
        if self.spacings:
            low, median, high = np.percentile(self.spacings, [10, 50, 90], axis=0).round(4).tolist()
            summary["spacing_zyx_mm"] = {"p10": low, "median": median, "p90": high}
        if self.foreground.cases:
            summary["foreground_hu"] = {f"p{p:g}": self.foreground.percentile(p) for p in (0.5, 50, 99.5)}
        return summary


def inspect_cohort(options: Options, profile: Profile) -> Inspection:
    """The choices of geometry and intensity that the user's options leave open, and what a policy may see."""
    intensities = ("global_zscore", *PROFILES) if options.calibration else ("hu", *PROFILES)
    choices = {
        "geometry": ("requested",) if options.spacing else ("fixed", "planner_isotropic"),
        "intensity": (options.intensity,) if options.intensity else intensities,
    }
    view = {"task": options.task, **profile.summary()}
    return Inspection({"options": settings(options), **profile.summary()}, view, Catalog(choices))


def is_calibrated(options: Options, choice: Choice) -> bool:
    return options.calibration and choice["intensity"] != "hu"


def planner_spacing(spacings: ArrayLike, task: str | None) -> float:
    """The geometric mean of the median spacings, to 0.1 mm, within the task's limits.

    An axis over three times coarser than the others counts with its 10th percentile. Micro-CT keeps its own
    spacing, to two digits.
    """
    spacings = np.asarray(spacings)
    typical = np.median(spacings, axis=0)
    coarsest = typical.argmax()
    if typical[coarsest] > 3 * np.delete(typical, coarsest).max():
        typical[coarsest] = np.percentile(spacings[:, coarsest], 10)
    mean, (low, high) = float(np.cbrt(typical.prod())), _SPACING_LIMITS_MM.get(task, _OTHER_TASKS_MM)
    return float(f"{mean:.2g}") if typical.max() <= _MICRO_CT_MM else min(max(round(mean, 1), low), high)


def patch_size(spacing: ArrayLike) -> list[int]:
    """Voxels along z, y and x for a field of 144 mm, to a multiple of 16. Micro-CT has no such field."""
    if np.max(spacing) <= _MICRO_CT_MM:
        return [_MICRO_CT_PATCH] * 3
    multiples = np.floor(PATCH_MM / np.broadcast_to(spacing, 3) / PATCH_MULTIPLE + 0.5)
    return (np.maximum(multiples, 1).astype(int) * PATCH_MULTIPLE).tolist()


def resolve_spacing(options: Options, choice: Choice, profile: Profile) -> float | Literal["native"]:
    if options.spacing or choice["geometry"] == "fixed":
        return options.spacing or FIXED_SPACING_MM
    if not profile.spacings:
        raise UsageError("There is no usable training case to plan the spacing from. Add one, or give --spacing.")
    return planner_spacing(profile.spacings, options.task)


def resolve_recipe(
    options: Options,
    choice: Choice,
    profile: Profile,
    dataset: Dataset,
) -> Recipe:
    spacing, knots, calibration = (
        resolve_spacing(options, choice, profile),
        PROFILES.get(choice["intensity"]),
        None,
    )
    if is_calibrated(options, choice):
        if not profile.foreground.cases:
            raise UsageError(
                "There is no usable training case with labels or a body to calibrate on. "
                "Add one, or give --no-calibration."
            )
        knots, calibration = profile.foreground.calibrate(choice["intensity"])
    structures = dataset.structure_values()
    names = class_names(dataset.classes, structures)
    return Recipe(
        spacing=spacing,
        intensity=choice["intensity"],
        knots=knots,
        calibration=calibration,
        interpolation=options.interpolation,
        crop=options.crop,
        classes=names,
        structures=structures,
        map_values=dataset.map_values,
        distances=class_values(options.distances, names),
        instances=class_values(options.instances, names),
    )


def class_names(classes: Mapping[int, str], structures: Mapping[str, int]) -> dict[int, str]:
    return dict(sorted({**{value: name for name, value in structures.items()}, **classes}.items()))


def class_values(asked: Sequence[str], names: Mapping[int, str]) -> tuple[int, ...]:
    """The label values of classes that were given by name, in any letter case, or by number."""
    known = {name.casefold(): value for value, name in names.items()}
    for word in asked:
        if word not in known and not (word.isdecimal() and 0 < int(word[:9]) < 2**16):
            listed = f"one of {', '.join(list(names.values())[:20])}, or " if names else ""
            raise UsageError(f"{word!r} is not a class of this cohort. Give {listed}a label's number.")
    return tuple(sorted({known.get(word) or int(word) for word in asked}))
