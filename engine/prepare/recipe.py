"""Choose a cohort's recipe: the spacing, intensity map and label values that all its cases share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer

from ...storage.cases import ChannelKind, Dataset, number_structures
from ...storage.errors import UsageError
from ..flow import Inspection
from ..options import settings
from ..policy.guard import Catalog, Choice
from .intensity import PROFILES, Calibration, Foreground, Knots
from .options import Options
from .parsing import window_knots
from .selection import Groups, Selection, class_names, class_values
from .spacing import FIXED_SPACING_MM, Spacing, VoxelSize, median_spacing, planner_spacing

_LATER_FIELDS = ("labels", "input_classes", "crop_to", "margin", "channels")
"""The first release lacked these. They are not written when unused, so that its recipes stay as they are."""
_RENUMBER = "Renumber the labels, or make a new recipe: give --overwrite or another OUT, and no --recipe."


class ChannelRecipe(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    kind: ChannelKind
    intensity: str
    """A CT's map; "zscore" for a channel that is standardised case by case; or "plain"."""
    knots: Knots | None = None
    calibration: Calibration | None = None


class Recipe(BaseModel):
    model_config = ConfigDict(frozen=True)

    spacing: Spacing
    intensity: str
    knots: Knots | None
    """(HU, stored value), calibration included. None stores plain HU."""
    calibration: Calibration | None
    interpolation: Literal["linear", "cubic"]
    crop: bool
    classes: dict[int, str]
    """The names of the stored label values."""
    structures: dict[str, int]
    """The input's label value for each structure that comes as a binary mask."""
    distances: tuple[int, ...] = ()
    """The classes that get a signed distance map."""
    instances: tuple[int, ...] = ()
    map_values: int = 0
    """The highest value that is reserved for label maps. Structures that come as binary masks follow it."""
    labels: Groups = ()
    """What --labels makes each stored class of."""
    input_classes: dict[int, str] = {}
    """With `labels`: the input's names for its label values."""
    crop_to: tuple[str, ...] = ()
    margin: float = 0.0
    """In mm, around `crop_to`."""
    channels: tuple[ChannelRecipe, ...] = ()
    """If there are several. The first repeats `intensity`, `knots` and `calibration`."""

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if value or name not in _LATER_FIELDS}

    @property
    def settings(self) -> dict[str, Any]:
        """Everything but the classes, which more cases may add to."""
        return self.model_dump(mode="json", exclude={"classes", "structures", "input_classes"})

    @property
    def selection(self) -> Selection:
        return Selection(self.input_classes if self.labels else self.classes, self.labels, self.crop_to, self.margin)

    def labelled_as(self, other: "Recipe") -> "Recipe":
        """This recipe with another's classes, and with its --crop-to."""
        names = ("classes", "structures", "map_values", "labels", "input_classes", "crop_to", "margin")
        return self.model_copy(update={name: getattr(other, name) for name in names})

    def extended(self, dataset: Dataset) -> "Recipe":
        """The recipe for a data set with more cases. Known classes keep their values, and new structures follow."""
        before = self.selection.names
        known = {name.casefold(): value for value, name in before.items()}
        for value, name in dataset.classes.items():
            if known.get(name.casefold(), value) != value:
                cause = f"'{name}' is label {value} here, and {known[name.casefold()]} in the recipe."
                raise UsageError(f"{cause} {_RENUMBER}")
            if before.get(value, name).casefold() != name.casefold():
                cause = f"Label {value} is '{name}' here, and '{before[value]}' in the recipe."
                raise UsageError(f"{cause} {_RENUMBER}")
        names = {**dataset.classes, **before}
        added = number_structures(dataset.structure_values(), names, max(self.map_values, dataset.map_values))
        listed = {"input_classes" if self.labels else "classes": class_names(names, added)}
        recipe = self.model_copy(update={**listed, "structures": self.structures | added})
        recipe.selection.check()
        return recipe


@dataclass
class Profile:
    """The spacings and foreground intensities of the training cases, from which the recipe is chosen."""

    spacings: list[list[float]] = field(default_factory=list)
    shapes: list[list[int]] = field(default_factory=list)
    labelled: Foreground = field(default_factory=lambda: Foreground("labels"))
    unlabelled: Foreground = field(default_factory=lambda: Foreground("body"))
    channels: dict[tuple[str, str], Foreground] = field(default_factory=dict)
    """By the name of a further channel, and that of the first channel's foreground."""

    def add(self, survey: Mapping[str, Any]) -> None:
        self.spacings.append(survey["spacing"])
        self.shapes.append(survey["shape"])
        if "histogram" in survey:
            (own := self.labelled if survey["labelled"] else self.unlabelled).add(*survey["histogram"])
            for name, histogram in survey.get("channels", {}).items():
                self.channels.setdefault((name, own.name), Foreground(own.name)).add(*histogram)

    def add_unless_held_out(self, surveys: Sequence[tuple[str, Mapping[str, Any]]]) -> None:
        """Given splits and surveys, add the training cases of which no other split has a copy, if that leaves any."""
        held_out = {survey.get("voxels") for split, survey in surveys if split != "train"} - {None}
        training = [survey for split, survey in surveys if split == "train"]
        clean = [survey for survey in training if survey.get("voxels") not in held_out]
        for survey in clean if clean or self.foreground.cases else training:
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
    asked = "window" if options.window else options.intensity
    choices = {
        "geometry": ("requested",) if options.spacing else ("fixed", "planner_isotropic"),
        "intensity": (asked,) if asked else intensities,
    }
    view = {"task": options.task, **profile.summary()}
    return Inspection({"options": settings(options), **profile.summary()}, view, Catalog(choices))


def is_calibrated(options: Options, choice: Choice) -> bool:
    return options.calibration and choice["intensity"] != "hu"


def is_planned(options: Options, choice: Choice) -> bool:
    """Whether the spacing follows from the training cases'."""
    return options.spacing == "median" or choice["geometry"] == "planner_isotropic"


def resolve_spacing(options: Options, choice: Choice, profile: Profile) -> Spacing:
    asked = options.spacing or FIXED_SPACING_MM
    if not is_planned(options, choice):
        if asked == "native":
            return "native"
        sizes = [float(size) for size in str(asked).split("x")]
        return VoxelSize(*reversed(sizes)) if len(sizes) == 3 else sizes[0]
    if not profile.spacings:
        raise UsageError("There is no usable training case to plan the spacing from. Add one, or give --spacing in mm.")
    if asked == "median":
        return median_spacing(profile.spacings, profile.shapes)
    return planner_spacing(profile.spacings, options.task)


def resolve_recipe(
    options: Options,
    choice: Choice,
    profile: Profile,
    dataset: Dataset,
) -> Recipe:
    spacing = resolve_spacing(options, choice, profile)
    first, channels = _ct_channel(next(iter(dataset.channels), "ct"), options, choice, profile.foreground), []
    for name, kind in list(dataset.channels.items())[1:]:
        if kind == "ct":
            foreground = profile.channels.get((name, profile.foreground.name), Foreground(""))
            channels.append(_ct_channel(name, options, choice, foreground))
        else:
            is_standardised = kind == "other" and choice["intensity"] != "hu"
            channels.append(ChannelRecipe(name=name, kind=kind, intensity="zscore" if is_standardised else "plain"))
    selection = Selection.of(options, dataset)
    names = selection.classes
    return Recipe(
        spacing=spacing,
        intensity=choice["intensity"],
        knots=first.knots,
        calibration=first.calibration,
        interpolation=options.interpolation,
        crop=options.crop,
        classes=names,
        structures=dataset.structure_values(),
        map_values=dataset.map_values,
        distances=class_values(options.distances, names),
        instances=class_values(options.instances, names),
        labels=selection.groups,
        input_classes=dict(selection.names) if selection.groups else {},
        crop_to=selection.crop_to,
        margin=selection.margin,
        channels=(first, *channels) if channels else (),
    )


def _ct_channel(name: str, options: Options, choice: Choice, foreground: Foreground) -> ChannelRecipe:
    knots, calibration = window_knots(options.window) if options.window else PROFILES.get(choice["intensity"]), None
    if is_calibrated(options, choice):
        if not foreground.cases:
            raise UsageError(
                "There is no usable training case with labels or a body to calibrate on. "
                "Add one, or give --no-calibration."
            )
        knots, calibration = foreground.calibrate(knots)
    return ChannelRecipe(name=name, kind="ct", intensity=choice["intensity"], knots=knots, calibration=calibration)
