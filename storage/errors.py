"""What can be wrong with a user's input: the whole request, one case, or something that a person should check."""

from dataclasses import dataclass
from typing import Literal

Category = Literal[
    "missing_metadata",
    "modality_mismatch",
    "excluded_candidate",
    "out_of_candidate",
    "conversion_failure",
    "quality_control",
    "malformed_choice",
    "policy_request",
    "policy_failure",
    "verification",
    "resources",
    "changed_input",
    "changed_plan",
    "changed_result",
]


class UsageError(ValueError):
    """The request as a whole cannot be carried out."""


class Doubt(str):
    """A note on something that a person should check in a case that completes, such as an interpolated slice.

    It travels among a case's routine notes, and is shown apart from them in the `review` column.
    """


@dataclass(eq=False)
class CaseError(Exception):
    """Why one case, or one of its scans, cannot be used, and what its owner can do about it."""

    subject: str
    """The file or series at fault."""
    cause: str
    remedy: str
    category: Category = "quality_control"

    @property
    def reason(self) -> str:
        return f"{self.subject}: {self.cause}"

    def __str__(self) -> str:
        return f"{self.reason}. {self.remedy}"

    def __reduce__(self) -> tuple[type, tuple[str, ...]]:
        return CaseError, (self.subject, self.cause, self.remedy, self.category)
