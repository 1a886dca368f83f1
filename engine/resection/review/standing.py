"""Where a stored plan stands now. The user may have edited or confirmed a surface since it was made."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ....storage.errors import CaseError
from ..edits import SurfaceEdits
from ..plan import EDITED, UNCONFIRMED, Plan
from ..search.propose import BEST

UNCHECKED_RELEASE = "unchecked: an earlier release made this plan; run plan with --overwrite"


@dataclass(frozen=True)
class Standing:
    selected: str
    """The confirmed surface, or else the edited one, or else the best."""
    is_confirmed: bool
    refusal: str
    """Why the stored cutting order is absent or void, or "" if it holds."""
    is_edit_unchecked: bool = False
    problem: str = ""
    """What is wrong with one of the user's files."""
    is_final: bool = False
    """Whether `plan` has already tried to order the cuts of the confirmed surface."""

    @staticmethod
    def of(plan: Plan, edits: SurfaceEdits) -> "Standing":
        unconfirmed = EDITED if EDITED in plan.surfaces else BEST
        try:
            edit, word = edits.read_edit(), next(reversed(edits.read_confirmations()), None)
        except CaseError as error:
            return Standing(unconfirmed, False, error.reason, True, str(error))
        is_unchecked = edit != plan.surfaces.get(EDITED)
        stale = word and word.staleness(plan.masks, plan.rules, edit)
        if not word or stale:
            return Standing(unconfirmed, False, stale or UNCONFIRMED, is_unchecked)
        names = [name for name in (word.name, *plan.surfaces) if plan.surfaces.get(name) == word.patch]
        if not names:
            return Standing(unconfirmed, False, "the confirmed surface has not been checked", True)
        is_ordered = plan.is_confirmed and plan.surfaces[plan.selected] == word.patch
        refusal = plan.refusal if is_ordered else "its cuts have not been ordered since it was confirmed"
        return Standing(names[0], True, refusal, is_unchecked, is_final=is_ordered)

    def rows(self, record: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The rows of surfaces.csv, from a case's execution record."""
        confirmed = {self.selected: "yes"} if self.is_confirmed else {}
        return [
            {"supply": UNCHECKED_RELEASE, **row, "confirmed": confirmed.get(row["surface"], "no")}
            for row in record["surfaces"]
        ]

    def columns(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """The row of plans.csv. The cells of a void cutting order are None."""
        (row,) = (row for row in self.rows(record) if row["surface"] == self.selected)
        if self.refusal:
            return row | {"sequence": f"refused: {self.refusal}"} | dict.fromkeys(record["sequence"])
        return row | {"sequence": "done"} | record["sequence"]
