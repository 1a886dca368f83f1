"""What a skill is given: the saved state of one case, or of the cohort."""

import json
from functools import cached_property
from typing import Any
from urllib.parse import quote, urlencode

from ....engine.corrections.verdicts import VerdictRecord
from ....engine.outcome import Outcome
from ....engine.records import CaseRecords
from ....engine.resection.edits import SurfaceEdits
from ....engine.resection.review.standing import Standing
from ....engine.stored.case import StoredCase
from ....engine.stored.surfaces import plan_of
from ....storage.errors import UsageError
from ..folders import Workspace
from .errors import Unavailable
from .results import Link, VoxelGrid


class Subject:
    """Collects the warnings, links and pictures that go with a result."""

    def __init__(self) -> None:
        self._warnings: list[str] = []
        self._links: list[Link] = []
        self._pictures: list[str] = []

    def warn(self, text: str) -> None:
        """Tell the reader what to check.

        Args:
            text: The warning. It is shown with the result, and never sent to a model.
        """
        self._warnings += [text] if text else []

    def link(self, title: str, **place: Any) -> None:
        """Add a link to a place in the workspace's page.

        Args:
            title: The link's text.
            **place: Any of `case`, `lesion`, `slice` and `tab`.
        """
        texts = {key: json.dumps(value) if isinstance(value, list) else value for key, value in place.items()}
        self._links.append(Link(title=title, address=f"#{urlencode(texts, quote_via=quote)}"))

    def _extras(self) -> dict[str, Any]:
        return {"warnings": self._warnings, "links": self._links, "pictures": self._pictures}


class SavedCase(Subject):
    """One case as it was last saved. A skill that takes this as its first parameter is about a case."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        super().__init__()
        self._workspace = workspace
        try:
            workspace.outcome(name)
        except UsageError as error:
            raise Unavailable("There is no such case.", str(error)) from None
        try:
            self.stored: StoredCase = workspace.case(name)
            """Its scan, masks and grid."""
        except UsageError as error:
            raise Unavailable("This case is not complete, so it has no measurements.", str(error)) from None
        self._records, self._seal = CaseRecords.read(self.stored.store)

    @property
    def record(self) -> dict[str, Any]:
        """Its execution record. After `liver`, that has "measurements", "lesions" and "links"."""
        return self._records.execution.details

    @property
    def outcome(self) -> Outcome:
        """Its row of cases.csv."""
        return Outcome.of(self._records.run, self._seal)

    @cached_property
    def plan(self) -> StoredCase | None:
        """Its resection plan, if that is up to date. A skill that reads it must have the prerequisite "plan"."""
        return self._workspace.planned(self.stored.name)

    def link(self, title: str, **place: Any) -> None:
        """Add a link to this case in the workspace's page.

        Args:
            title: The link's text.
            **place: Any of `lesion`, `slice` and `tab`.
        """
        super().link(title, **{"case": self.stored.name} | place)

    def attach(self, file: str, title: str | None = None, of_plan: bool = False) -> None:
        """Show one of the case's review files with the result, if it has that file.

        Args:
            file: Its name, such as "lesion_1.png".
            title: The text of a link to it. Without one, it is shown as a picture.
            of_plan: Whether it is a file of the case's plan.
        """
        if (owner := self.plan if of_plan else self.stored) and file in owner.store.attachments:
            address = f"api/cases/{quote(owner.name, safe='')}/{'plan/' * of_plan}files/{quote(file, safe='')}"
            if title:
                self._links.append(Link(title=title, address=address))
            else:
                self._pictures.append(address)

    def _content(self, with_plan: bool) -> list[Any]:
        """What a result depends on."""
        plan = [self.plan.seal, vars(planning(self)[1])] if with_plan and self.plan else []
        return [self.stored.name, self._seal, *plan]

    def _is_current(self) -> bool:
        """Whether no save has replaced the case since it was opened."""
        return CaseRecords.read(self.stored.store)[1] == self._seal

    def _mask_version(self) -> int | None:
        """A plan has the version of the case that it was made from. That is not known once the plan is out of date."""
        workspace, name = self._workspace, self.stored.name
        is_known = workspace.job != "plan" or (self.plan and workspace.scanned(name) != self.stored)
        return workspace.mask_version(name) if is_known else None

    def _extras(self) -> dict[str, Any]:
        grid = self.stored.store.grid()
        spacing = grid.spacing.round(6).tolist()
        return super()._extras() | {
            "case": self.stored.name,
            "mask_version": self._mask_version(),
            "grid": VoxelGrid(shape_zyx=list(grid.shape), spacing_zyx_mm=spacing, affine=grid.matrix.tolist()),
        }


def planning(case: SavedCase) -> tuple[dict[str, Any], Standing]:
    """The execution record of a case that has a plan, and where its edit and confirmation stand now."""
    assert case.plan is not None
    edits = SurfaceEdits(case._workspace.plans_folder, case.stored.name)
    return case.plan.records["execution"], Standing.of(plan_of(case.plan), edits)


class SavedCohort(Subject):
    """Every case's row, as last saved. A skill that takes this as its first parameter is about the cohort."""

    def __init__(self, outcomes: list[Outcome], verdicts: dict[str, VerdictRecord], columns: list[str]) -> None:
        super().__init__()
        self.outcomes = outcomes
        """Every case, whatever its state."""
        judged = ((outcome, record) for outcome in outcomes if (record := verdicts.get(outcome.case)))
        self.verdicts = {o.case: r.verdict for o, r in judged if r.holds_for(o)}
        """Whether a reviewer has "accepted" or "rejected" a case, by its name. A change voids an acceptance."""
        self.columns = columns
        """The names of those of the outcomes' columns that hold numbers."""
