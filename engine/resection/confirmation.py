"""A user's word that one surface may be sequenced. It holds only while everything that they saw is the same."""

from pydantic import BaseModel, ConfigDict, ValidationError

from .bezier import Patch
from .edits import Decisions
from .rules import Rules


class Confirmation(BaseModel):
    """A user's approval of one surface for sequencing. It holds while the masks, rules and edit stay the same."""

    model_config = ConfigDict(frozen=True)

    name: str
    patch: Patch
    masks: str
    """The digest of the anatomy."""
    rules: Rules
    edit: Patch | None
    """The surface in the user's surface.csv at the time, if there was one."""
    time: str

    def staleness(self, masks: str, rules: Rules, edit: Patch | None) -> str | None:
        """Why the confirmation no longer holds, or None if it does."""
        if masks != self.masks:
            return "the masks have changed since the surface was confirmed"
        if rules != self.rules:
            return "--margin or --min-remnant has changed since the surface was confirmed"
        if edit not in (self.edit, self.patch):
            return f"the edit has been {'changed' if edit else 'removed'} since the surface was confirmed"
        return None


def read_confirmation(decisions: Decisions) -> Confirmation | None:
    try:
        return next(map(Confirmation.model_validate, reversed(decisions.read_confirmations())), None)
    except ValidationError:
        raise decisions.damaged from None


def read_edit(decisions: Decisions) -> Patch | None:
    if (table := decisions.read_edit()) is None:
        return None
    try:
        return Patch.of(table)
    except ValueError as error:
        remedy = "Change only height_mm, or move all the bases together."
        raise decisions.error(decisions.edit, str(error), remedy) from None
