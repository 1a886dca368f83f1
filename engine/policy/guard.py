"""Check a policy's answer: it must name options from the catalog, or it is refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...storage.errors import CaseError

Choices = Mapping[str, tuple[str, ...]]
"""For each question, the options that may be chosen."""

Choice = dict[str, str]
"""For each question, the option that was chosen."""

AUDIT_FIELDS = ("confidence", "rationale")
"""A policy may add these to its answer. They are recorded, and change nothing."""
_OTHER_POLICY = "Use another --policy."
_DECIDE = "Use --policy auto, or settle it with --phase or --all-series; 'ctprep inspect' lists the candidates."


@dataclass(frozen=True)
class Catalog:
    """The options that a policy may choose from."""

    choices: Choices
    excluded: Mapping[str, CaseError] = field(default_factory=dict)
    """Options that exist but are not eligible, with the reason."""

    @property
    def is_open(self) -> bool:
        """Whether every question still has an option."""
        return all(self.choices.values())

    def without(self, choice: Choice, failure: CaseError) -> "Catalog":
        """The catalog after a choice has failed."""
        failed = set(choice.values())
        left = {name: tuple(o for o in options if o not in failed) for name, options in self.choices.items()}
        return Catalog(left, {**self.excluded, **dict.fromkeys(failed, failure)})


def guard(catalog: Catalog, answer: object) -> Choice:
    """Return the choice in an answer. Raises CaseError for a bad answer, or one that asks for quarantine."""
    if not isinstance(answer, Mapping):
        raise CaseError("policy", "its answer is not a mapping", _OTHER_POLICY, "malformed_choice")
    fields = {key: value for key, value in answer.items() if key not in AUDIT_FIELDS}
    if set(fields) == {"quarantine"}:
        raise CaseError("policy", str(fields["quarantine"])[:300], _DECIDE, "policy_request")
    if set(fields) != set(catalog.choices) or not all(isinstance(value, str) for value in fields.values()):
        cause = f"its answer must give one option, as text, for each of: {', '.join(catalog.choices)}"
        raise CaseError("policy", cause, _OTHER_POLICY, "malformed_choice")
    choice = {name: fields[name].strip().casefold() for name in catalog.choices}
    for name, option in choice.items():
        if option in catalog.choices[name]:
            continue
        if option in catalog.excluded:
            raise catalog.excluded[option]
        raise CaseError("policy", f"it chose a {name} that is not in the catalog", _OTHER_POLICY, "out_of_candidate")
    return choice
