"""`prepare` with channels, as the flow sees it. Each further channel is placed on the first, and sampled once."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from ...storage.cases import Case, ChannelKind, Scan
from ...storage.decoder import Decoder
from ...storage.errors import CaseError
from ...storage.files import Digests
from ...storage.grid import Grid
from ...storage.volume import Volume
from ...storage.zarr.store import Channel, Store
from ..flow import Execution, Inspection
from ..policy.guard import Choice
from ..policy.series import candidates, chosen
from ..prepare.execute import execute
from ..prepare.inputs import Inputs
from ..prepare.intensity import Knots
from ..prepare.kind import Prepare
from ..prepare.options import Registration
from ..prepare.plan import Plan
from ..prepare.verify import verify
from ..register.alignment import Alignment, alignment_bytes, find_alignment
from ..register.options import Freedom
from ..register.pictures import comparison, verdict
from ..register.verify import verify_alignment
from ..volumes.reference import read_back_file, require, verifying
from .choosing import Taken, further_scans, missing, preference_for
from .sources import Points, Source, Stacked

_SAME_MM = 0.01
_COVER_POINTS = 10_000


class ChannelPlan(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    source: Grid
    alignment: Alignment | None
    """None if its header places it."""
    intensity: str
    knots: Knots | None

    @property
    def placed(self) -> Grid:
        """Its grid as it lies in the first channel's space."""
        return self.alignment.transform.place(self.source) if self.alignment else self.source


class StackPlan(Plan):
    channels: tuple[ChannelPlan, ...]
    """Those after the first."""

    def of_channel(self, channel: ChannelPlan) -> Plan:
        """The plan that takes one further channel to the target."""
        return Plan(
            recipe=self.recipe.model_copy(update={"knots": channel.knots}),
            source=(placed := channel.placed),
            target=self.target,
            resampled=self.resampled or placed != self.source,
            whole=False,
        )

    @property
    def stored_channels(self) -> list[Channel]:
        first = Channel(self.recipe.channels[0].name, self.recipe.intensity, self.recipe.knots)
        return [first, *(Channel(own.name, own.intensity, own.knots) for own in self.channels)]


@dataclass(frozen=True)
class Stack(Prepare):
    """With one channel it only chooses that scan, and the result has no channel axis."""

    channels: Mapping[str, ChannelKind] = field(default_factory=dict)
    transform: Registration | None = None

    def inspect(self, case: Case) -> Inspection:
        if case.channels.get(first := next(iter(self.channels))) == ():
            raise missing(first)
        inspection = Prepare.inspect(replace(self, preference=preference_for(case, first, self.preference)), case)
        if not (ranked := inspection.catalog.choices["series"]):
            excluded = list(inspection.catalog.excluded.values())
            if any(error.category == "excluded_candidate" for error in excluded):
                raise missing(first, excluded)
            return inspection
        inspection.profile["channels"] = {
            own.name: {"grid": asdict(own.scan.header()[0]), "key": own.scan.traits.key}
            for own in self._further(case, candidates(case)[ranked[0]])
        }
        return inspection

    def _further(self, case: Case, first: Scan) -> list[Taken]:
        return list(further_scans(case, first, self.channels, self.preference.task))

    def _freedom(self, case: Case, first: Scan, own: Taken) -> Freedom | None:
        """nnU-Net's format promises that the channels of one grid are aligned, so by default they are left so."""
        if self.channels[own.name] != "ct" or self.transform == "none":
            return None
        grid, other = first.header()[0], own.scan.header()[0]
        is_promised = own.name in case.aligned and grid.shape == other.shape and grid.window(other, _SAME_MM)
        return self.transform or (None if is_promised else "deformable")

    def files(self, case: Case, choice: Choice) -> list[Path]:
        further = self._further(case, chosen(case, choice))
        return [*super().files(case, choice), *(file for own in further for file in own.scan.files)]

    def _bytes(self, case: Case, scan: Scan, target: Grid | None) -> tuple[int, int]:
        """Registration needs both scans in memory, so a case that has one is never spilled."""
        (held, spilled), is_registered = super()._bytes(case, scan, target), False
        for own in self._further(case, scan):
            grid = own.scan.header()[0]
            held += (8 + own.scan.traits.held_bytes) * grid.voxels
            if freedom := self._freedom(case, scan, own):
                held, is_registered = held + alignment_bytes(scan.header()[0], grid, freedom), True
        return held, held if is_registered else spilled

    def _read(self, case: Case, scan: Scan, digests: Digests, decoder: Decoder | None) -> Inputs:
        first, others = super()._read(case, scan, digests, None), []
        for own in self._further(case, scan):
            with _naming(own.name):
                kind, freedom = self.channels[own.name], self._freedom(case, scan, own)
                others.append(Source.read(own, kind, freedom, first, digests, self.hardware.threads))
        return Stacked(**{name: getattr(first, name) for name in Inputs.__dataclass_fields__}, others=others)

    @property
    def survey_settings(self) -> list[Any]:
        return [*super().survey_settings, list(self.channels.items()), self.transform]

    def survey(self, inputs: Inputs) -> dict[str, Any]:
        """Each CT channel's histogram under the first one's foreground. A rigid alignment is close enough for that."""
        assert isinstance(inputs, Stacked)
        points, found = Points.of(inputs, self.selection.margin), {}
        for source in (source for source in inputs.others if source.kind == "ct"):
            with _naming(source.name):
                grid = source.own.image.grid
                placed = find_alignment(source.scans).transform.place(grid) if source.freedom else grid
                found[source.name] = source.histogram(placed, points)
        return super().survey(inputs) | {"channels": found}

    def resolve(self, inputs: Inputs) -> StackPlan:
        assert isinstance(inputs, Stacked)
        plan, channels = super().resolve(inputs), []
        for source, own in zip(inputs.others, plan.recipe.channels[1:], strict=True):
            with _naming(source.name):
                alignment = find_alignment(source.scans, source.freedom) if source.freedom else None
                knots = own.knots if source.kind == "ct" else source.knots(plan.target, own.intensity == "zscore")
            known = {"name": own.name, "intensity": own.intensity, "source": source.own.image.grid}
            channels.append(ChannelPlan(**known, alignment=alignment, knots=knots))
        return StackPlan(**dict(plan), channels=tuple(channels))

    def execute(self, plan: Plan, inputs: Inputs, store: Store) -> Execution:
        assert isinstance(plan, StackPlan) and isinstance(inputs, Stacked)
        if not plan.channels:
            return super().execute(plan, inputs, store)
        points, notes, columns = Points.of(inputs, self.selection.margin, _COVER_POINTS), [], {}
        for source, own in zip(inputs.others, plan.channels, strict=True):
            with _naming(own.name):
                found = [
                    *source.own.notes,
                    *source.doubts(own.placed, points),
                    *(own.alignment.notes if own.alignment else ()),
                ]
            notes += [type(note)(f"channel {own.name}: {note}") for note in found]
            columns[f"{own.name}_source"] = source.own.subject
            columns[f"{own.name}_alignment"] = verdict(own.alignment) if own.alignment else "By its header"
        done = execute(plan, inputs, store, self.hardware.threads, _placed(plan, inputs), plan.stored_channels)
        digests = dict(done.digests)
        for number, (source, own) in enumerate(zip(inputs.others, plan.channels, strict=True), 1):
            if own.alignment:
                store.attach(_picture(number), comparison(source.scans, own.alignment.transform), digests)
        done = replace(done, columns=done.columns | columns, notes=(*done.notes, *notes), digests=digests)
        return self._described(done, inputs)

    def verify(self, plan: Plan, inputs: Inputs, execution: Execution, store: Store) -> dict[str, Any]:
        assert isinstance(plan, StackPlan) and isinstance(inputs, Stacked)
        pictures, alignments = Digests(), {}
        for number, (source, own) in enumerate(zip(inputs.others, plan.channels, strict=True), 1):
            with _naming(own.name), verifying(source.own.subject):
                require(own.source == source.own.image.grid, "its grid is not the planned one")
                require(store.channels[number].name == own.name, "it is stored under another name")
                if own.alignment:
                    alignments[own.name] = verify_alignment(own.alignment, source.scans)
                    read_back_file(store, _picture(number), pictures)
        arrays = {path: kept for path, kept in execution.digests.items() if pictures.get(path) != kept}
        source = inputs.subject, inputs.image, inputs.layers, replace(execution, digests=arrays)
        others = [(own, placed.image) for own, placed in _placed(plan, inputs)]
        return verify(plan, *source, store, inputs.crop_box, inputs.merged_sizes, others) | {"alignments": alignments}


def _placed(plan: StackPlan, inputs: Stacked) -> list[tuple[Plan, Inputs]]:
    plans = list(map(plan.of_channel, plan.channels))
    sources = (source.own for source in inputs.others)
    return [(p, replace(own, image=Volume(own.image.array, p.source))) for p, own in zip(plans, sources, strict=True)]


def _picture(number: int) -> str:
    return f"channel_{number}.jpg"


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Name the channel in any CaseError from the block."""
    try:
        yield
    except CaseError as error:
        if error.subject.startswith("channel "):
            raise
        raise replace(error, subject=f"channel {name}, {error.subject}") from None
