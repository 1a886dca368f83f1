"""What a skill can need before it runs, and what the user is told if that is missing."""

from collections.abc import Callable
from dataclasses import dataclass

from ....engine.liver.structures import VESSELS
from .subjects import SavedCase


@dataclass(frozen=True)
class Prerequisite:
    description: str
    jobs: tuple[str, ...]
    """The jobs whose results can meet it. If it is empty, any can."""
    is_met: Callable[[SavedCase], object]
    refusal: str


def _mask(noun: str, *names: str) -> Prerequisite:
    return Prerequisite(
        f"a {noun} mask",
        ("liver",),
        lambda case: any(f"{name}_ml" in case.record["measurements"] for name in names),
        f"This case has no {noun} mask. Add one to its input, or paint and save one.",
    )


PREREQUISITES = {
    "measured": Prerequisite("the results of 'ctprep liver'", ("liver",), lambda _: True, ""),
    "prepared": Prerequisite("the results of 'ctprep prepare'", ("prepare",), lambda _: True, ""),
    "liver": _mask("liver", "liver"),
    "tumor": _mask("tumour", "tumor"),
    "vessels": _mask("vessel", *VESSELS),
    "scan": Prerequisite(
        "a scan", (), lambda case: case.stored.image is not None, "This case has only masks. Add its scan to the input."
    ),
    "review": Prerequisite(
        "review files",
        ("liver",),
        lambda case: "key_slices" in case.record,
        "This case has no review files. Run 'ctprep liver' again without --no-review.",
    ),
    "plan": Prerequisite(
        "a plan made from the saved masks",
        ("liver", "plan"),
        lambda case: case.plan,
        "This case has no plan that is up to date. Plan it in the page, or run 'ctprep plan'.",
    ),
}
