"""The `prepare` job: survey the training cases, freeze one recipe, and run every case."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...engine.channels.choosing import check_channels
from ...engine.channels.preparing import preparing
from ...engine.flow import Flow
from ...engine.hardware import Hardware
from ...engine.options import checked, narrowed, settings
from ...engine.outcome import Outcome
from ...engine.policy.custom import Absent, find_policy
from ...engine.policy.rules import POLICIES
from ...engine.policy.series import every_series
from ...engine.prepare.correct import LabelCorrector
from ...engine.prepare.kind import Prepare
from ...engine.prepare.labels import LACKS
from ...engine.prepare.options import Options
from ...engine.prepare.recipe import Profile, Recipe, resolve_recipe
from ...engine.prepare.selection import Selection, class_values
from ...engine.prepare.spacing import describe_spacing
from ...engine.prepare.survey.decision import (
    cohort_records,
    contained,
    decide,
    fell_back,
    is_provisional,
    needs_voxels,
    unsurveyed,
    with_unsurveyed,
)
from ...engine.prepare.survey.headers import Preview
from ...engine.prepare.survey.voxels import survey_case, survey_key
from ...engine.prepare.twins import lookalikes
from ...engine.records import link
from ...engine.reruns import RUN_FILE
from ...engine.results_folder import ResultsFolder
from ...storage.cache import DiskCache
from ...storage.cases import Case, ChannelKind, Dataset
from ...storage.discovery.find import Search
from ...storage.errors import UsageError
from ..arguments import Patterns, PrepareArguments
from ..batch import Batch, Tasks
from ..job import Job
from ..results.cohort import Cohort
from ..results.summary import counted
from ..spec import JobSpec

_CASES_FOR_CLASSES = 100
"""About this many cases are asked which unnamed classes a user may paint."""


class PrepareJob(Job[PrepareArguments]):
    Arguments = PrepareArguments
    title = "Preparing"

    def __init__(self, spec: JobSpec) -> None:
        super().__init__(spec)
        given = self.arguments
        asked = given.policy
        policy = Absent(str(asked)) if spec.replay_of else find_policy(asked, given.llm_url, given.llm_model)
        self.options = replace(narrowed(given, Options), policy=policy.name)
        self.frozen = self.original if given.recipe is None else _with_recipe(given.recipe)
        """The cohort whose recipe is kept, if any."""
        if self.frozen is not None:
            is_own = self.frozen.path.resolve() == self.out.resolve()
            series = {} if is_own else {"phase": None, "all_series": False, "orientation": None}
            kept = {name: value for name, value in self.frozen.options.items() if name not in ("images", "masks")}
            self.options = self.options.under(checked(Options, kept | series))
        if (name := str(self.options.policy)) != policy.name:
            if name not in POLICIES:
                raise UsageError(f"The recipe was made with the policy {name}. Give that --policy again.")
            policy = POLICIES[name]
        self.policy = contained(policy, ResultsFolder(self.out))
        self.own = None if given.overwrite or spec.replay_of else _own_recipe(self.out, self.frozen)
        if self.own is not None and (self.frozen is not None or not is_provisional(self.own.records)):
            self.frozen = self.own
        self.surveys = self.frozen is None
        self.preview, self.selection = Preview({}, Profile()), Selection()
        self.labelled_as: Recipe | None = None
        """Set to read labels and channels as another cohort does, whatever the options say."""
        self.survey_cache: DiskCache | None = None
        """Set if the voxels are surveyed."""
        self.profile, self.alike, self.unsure = Profile(), set[str](), list[tuple[str, dict[str, Any]]]()
        """The surveys of cases that look `alike` across splits wait in `unsure`, since they may be copies."""

    @property
    def settings(self) -> dict[str, Any]:
        return settings(self.options) | settings(narrowed(self.arguments, Patterns))

    def discover(self, batch: Batch) -> Dataset:
        given, options = self.arguments, self.options
        kept = self.labelled_as if self.frozen is None else Recipe.model_validate(self.frozen.recipe)
        kinds: dict[str, ChannelKind] = {channel.name: channel.kind for channel in kept.channels} if kept else {}
        names = tuple(kinds or options.channels) or (None if kept or options.all_series else ())
        dataset = batch.find_cases(Path(given.input), Search(given.images, given.masks, channels=names))
        dataset = cases_to_prepare(replace(dataset, channels=kinds or dataset.channels), options)
        if self.frozen is None:  # refuse a class or a channel that does not exist before any work is done
            check_channels(dataset, options)
            self.selection = Selection.of(self.options, dataset)
            class_values([*self.options.distances, *self.options.instances], self.selection.classes)
        return dataset

    def _kind(self, batch: Batch) -> Prepare:
        return preparing(batch.dataset, self.options, batch.resources.hardware, self.selection)

    def survey(self, batch: Batch) -> Tasks | None:
        """If the recipe needs it: read a sample of the training cases, and held-out ones that may be their copies."""
        self.preview = Preview.of(batch.dataset, self._kind(batch))
        if not needs_voxels(self.options, self.policy, self.preview.profile):
            self.profile = self.preview.profile
            return None
        sample, others = self.preview.sample(cases := batch.dataset.cases, kind := self._kind(batch))
        for facts in others:
            self.profile.add(facts)
        self.alike = lookalikes([*sample, *(case for case in cases if case.split != "train")], self.preview.scans)
        names = self.alike | {case.name for case in sample}
        self.survey_cache = DiskCache(batch.folder.cache / "survey")
        flow, todo = Flow(kind, self.policy), []
        for case in (case for case in cases if case.name in names or case.name not in self.preview.scans):
            if not case.problem and (known := self.survey_cache.get(survey_key(flow, case))):
                self._measured(case.name, case.split, known)
            else:
                todo.append(case)
        peaks = {case.name: self.preview.peak(case, kind, None) for case in todo}
        return Tasks("Surveying", partial(survey_case, flow), todo, peaks)

    def surveyed(self, batch: Batch, outcome: Outcome) -> None:
        if self.survey_cache:
            self.survey_cache.put(outcome.seal, outcome.columns)
        self._measured(outcome.case, batch.outcomes[outcome.case].split, outcome.columns)

    def _measured(self, name: str, split: str, facts: dict[str, Any]) -> None:
        if name in self.alike:
            self.unsure.append((split, facts))
        elif split == "train":
            self.profile.add(facts)

    def freeze(self, batch: Batch) -> Flow | None:
        if self.survey_cache and not batch.pending:
            if batch.rerun.earlier:
                raise _explained("No case is usable with these options, so the earlier results were kept.", batch)
            return None
        if self.frozen is not None:
            self.preview = Preview.of(batch.dataset, self._kind(batch))
        self.recipe, records = self._new_recipe(batch) if self.frozen is None else self._kept_recipe(batch, self.frozen)
        if self.labelled_as:
            self.recipe = self.recipe.labelled_as(self.labelled_as.extended(batch.dataset))
        self.selection = self.recipe.selection
        self.kind = replace(self._kind(batch), recipe=self.recipe, structures=self.recipe.structures)
        if lost := unsurveyed(records):
            batch.notes.append(
                f"The recipe was made without {counted(len(lost), 'case')} whose survey failed. The first run that can "
                "read one fits it again, and redoes the cohort if it changes. To keep it for good, give --recipe OUT."
            )
        batch.records = link(records)
        corrector = LabelCorrector(self.recipe, batch.resources.hardware)
        return Flow(self.kind, self.policy, after_fallback=fell_back(records), corrector=corrector)

    def _new_recipe(self, batch: Batch) -> tuple[Recipe, dict[str, Any]]:
        options, profile, own = self.options, self.profile, self.own
        lost = [o.case for o in batch.outcomes.values() if o.state == "failed_system"]
        lost = [name for name in lost if batch.outcomes[name].split == "train" or name in self.alike]
        missed = unsurveyed(own.records) if own is not None else []
        still_lost = [name for name in lost if name in missed]
        if own is not None and not fell_back(own.records) and not any(case.name in missed for case in batch.pending):
            return self._kept_recipe(batch, own, still_lost)
        profile.add_unless_held_out(self.unsure)
        choice, trail = decide(options, self.policy, profile)
        if trail.fell_back:
            again = "Run the command again to ask it afresh; to discard its answers too, delete .cache/decisions."
            cause = trail.failures[-1].cause
            batch.notes.append(f"The expert rules decided, since the policy failed: {cause}. {again}")
            if own is not None:
                return self._kept_recipe(batch, own, missed)
        try:
            recipe = resolve_recipe(options, choice, profile, batch.dataset)
        except UsageError as error:
            raise _explained(str(error), batch) from None
        if own is not None:
            if not fell_back(own.records) and recipe.settings == Recipe.model_validate(own.recipe).settings:
                return self._kept_recipe(batch, own, lost)
            batch.rerun.outdate()
        return recipe, with_unsurveyed(cohort_records(options, profile, choice, trail, recipe), lost)

    def _kept_recipe(self, batch: Batch, frozen: Cohort, lost: Sequence[str] = ()) -> tuple[Recipe, dict[str, Any]]:
        recipe = Recipe.model_validate(frozen.recipe).extended(batch.dataset)
        decision = frozen.records["decision"] | {"recipe": recipe.model_dump(mode="json")}
        if self.original is None and not (frozen.counts["pending"] and frozen.path == self.out):
            with suppress(OSError):  # a recipe may travel without its cases
                decision["inherited_classes"] = list(map(list, frozen.classes.items()))
        return recipe, with_unsurveyed(frozen.records | {"decision": decision}, lost)

    def before_cases(self, batch: Batch) -> None:
        """The first release took no digest of the voxels. Take it now for those of its cases that could be a leak."""
        members = {} if self.arguments.overwrite else batch.rerun.roster.members
        lacking = {name for name, member in members.items() if member.was_stored and not member.voxels}
        if batch.flow and lacking and (names := lacking & lookalikes(batch.dataset.cases, self.preview.scans)):
            cases = [case for case in batch.dataset.cases if case.name in names]
            work = partial(survey_case, batch.flow)
            tasks = Tasks("Looking for copies", work, cases, {case.name: self.peak(case) for case in cases})
            for outcome in tasks.run("survey", batch.runner, batch.folder):
                members[outcome.case].voxels = outcome.columns.get("voxels", "")

    def peak(self, case: Case) -> tuple[int, bool]:
        return self.preview.peak(case, self.kind, self.recipe.spacing)

    @staticmethod
    def corrector(cohort: Cohort, hardware: Hardware) -> LabelCorrector | None:
        if not cohort.recipe:
            return None
        recipe, seen = Recipe.model_validate(cohort.recipe), {}
        for case in () if recipe.classes else list(cohort)[:: len(cohort) // _CASES_FOR_CLASSES + 1]:
            with suppress(OSError, ValueError, LookupError):  # `verify` is the one to report damage
                seen |= case.classes
        return LabelCorrector(recipe, hardware, seen)

    @staticmethod
    def summary(cohort: Cohort) -> Iterator[str]:
        if recipe := cohort.recipe:
            decision = cohort.records["decision"]
            yield from describe_choices(decision["policy"], decision["choice"], recipe["spacing"], cohort.patch_size)
            yield from _describe_recipe(Recipe.model_validate(recipe), [o for o in cohort.outcomes if o.is_complete])


def _describe_recipe(recipe: Recipe, complete: Sequence[Outcome]) -> Iterator[str]:
    clip = recipe.knots and f"clipped to {recipe.knots[0][0]:g} to {recipe.knots[-1][0]:g} HU"
    if fit := recipe.calibration:
        where = f"the {fit.foreground} of {counted(fit.cases, 'training case')}"
        yield f"  calibration  {clip}; mean {fit.mean:.4g} and SD {fit.std:.4g}, from {where}"
    elif recipe.intensity == "window":
        yield f"  calibration  none; {clip}"
    for number, channel in enumerate(recipe.channels):
        how = {"zscore": "standardised case by case", "plain": "as it came"}.get(channel.intensity, "CT")
        fit = channel.calibration
        yield f"  channel {number:<4} {channel.name}: {f'mean {fit.mean:.4g} and SD {fit.std:.4g}' if fit else how}"
    for number, (name, parts) in enumerate(recipe.labels, 1):
        is_absent = complete and not any(f"{LACKS}{name}" not in o.notes and o.columns["classes"] for o in complete)
        yield f"  class {number:<6} {name}, from {'+'.join(parts)}{'; no case has it' if is_absent else ''}"
    around = f"{', '.join(recipe.crop_to)} with a margin of {recipe.margin:g} mm" if recipe.crop_to else "the body"
    yield f"  resampling   {recipe.interpolation}, {f'cropped to {around}' if recipe.crop else 'not cropped'}"


def describe_choices(
    policy: str, choice: Mapping[str, str], spacing: Any, patch: Sequence[int] | None
) -> Iterator[str]:
    yield f"  policy       {policy}"
    yield f"  spacing      {describe_spacing(spacing)} ({choice['geometry']})"
    if patch:
        yield f"  patch        {'×'.join(map(str, patch))} voxels{' along z, y, x' * (len(set(patch)) > 1)}"
    yield f"  intensity    {choice['intensity']}"


def cases_to_prepare(dataset: Dataset, options: Options) -> Dataset:
    return every_series(dataset, options.preference) if options.all_series else dataset


def _explained(message: str, batch: Batch) -> UsageError:
    lost = [f"{o.case} was set aside: {o.reason}. {o.remedy}" for o in batch.outcomes.values() if o.reason]
    return UsageError(" ".join([message, *batch.notes, *lost[:3]]))


def _with_recipe(folder: str | Path) -> Cohort:
    cohort = Cohort(folder)
    if cohort.job != "prepare" or not cohort.recipe:
        raise UsageError(f"{cohort.path} has no recipe. Name the OUT folder of a prepare run that has finished.")
    return cohort


def _own_recipe(out: Path, lender: Cohort | None) -> Cohort | None:
    """The cohort in OUT, if it has results. Added cases get its recipe, and `lender`'s is refused if it is another."""
    if not ((out / RUN_FILE).is_file() and ResultsFolder(out).stored_cases() and (own := Cohort(out)).recipe):
        return None
    if lender is not None and len({repr(Recipe.model_validate(c.recipe).settings) for c in (own, lender)}) > 1:
        raise UsageError(f"{out} has another recipe than {lender.path}. Choose another OUT, or give --overwrite.")
    return own
