"""The `Policy` protocol and the built-in policies. A policy only picks among options, and cannot invent a number."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from .guard import Choices

View = Mapping[str, Any]
"""The facts that a policy may see. They hold no patient detail."""

TASK_PROFILES = {
    "abdomen": "abdomen_soft_tissue",
    "lung": "lung",
    "bone": "bone",
    "mediastinum": "mediastinum",
}


class PolicyFailed(Exception):
    """A policy could not answer. The message is shown to the user and stored."""


class PolicyUnavailable(PolicyFailed):
    """The service behind a policy is down or busy. The rest of the run asks it nothing new."""


class Policy(Protocol):
    """Anything with a `name` and `choose` can be given as `policy`. Answers are kept under its name."""

    @property
    def name(self) -> str: ...

    def choose(self, view: View, choices: Choices, feedback: str | None) -> object:
        """One option for each question, or {"quarantine": reason}.

        `feedback` is the category of the previous answer's failure, if this is a second try.
        """
        ...


@dataclass(frozen=True)
class Rules:
    """A built-in policy: it takes the best-ranked series, and its preferred geometry and intensity profile."""

    name: str
    geometry: str
    uses_task_profile: bool
    breaks_ties: bool = False

    def choose(self, view: View, choices: Choices, feedback: str | None) -> dict[str, str]:
        if "series" in choices and not self.breaks_ties:
            best, *others = (view["series"][name] for name in choices["series"])
            if any(other["rank"] == best["rank"] and other["same_as"] != best["same_as"] for other in others):
                return {"quarantine": "different series tie for first place"}
        task_profile = TASK_PROFILES.get(view.get("task", ""))
        intensities = ["global_zscore", task_profile]
        preferred = [self.geometry, *(intensities[::-1] if self.uses_task_profile else intensities)]
        return {name: next((p for p in preferred if p in options), options[0]) for name, options in choices.items()}


POLICIES = {
    rules.name: rules
    for rules in (
        Rules("auto", "planner_isotropic", uses_task_profile=True, breaks_ties=True),
        Rules("fixed", "fixed", uses_task_profile=False),
        Rules("expert", "fixed", uses_task_profile=True),
        Rules("statistical", "planner_isotropic", uses_task_profile=False),
    )
}
