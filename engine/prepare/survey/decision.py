"""Ask the policy for a recipe's geometry and intensity, and record its answer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ....storage.errors import CaseError, UsageError
from ...flow import Recovery, settle
from ...outcome import Trail
from ...policy.custom import CustomPolicy
from ...policy.guard import Choice
from ...policy.rules import Policy, Rules
from ...records import Payloads
from ...results_folder import ResultsFolder
from ..options import Options
from ..recipe import Profile, Recipe, inspect_cohort, is_calibrated, is_planned
from ..spacing import patch_size


def contained(policy: Policy, folder: ResultsFolder | None) -> Policy:
    """Any policy but our own rules is wrapped, so that its failures are caught and its answers kept."""
    return policy if isinstance(policy, Rules) else CustomPolicy(policy, folder)


def decide(options: Options, policy: Policy, profile: Profile) -> tuple[Choice, Trail]:
    """Ask the policy for the cohort's geometry and intensity."""
    trail = Trail()
    try:
        return settle(inspect_cohort(options, profile), policy, Recovery(), trail, lambda choice: choice), trail
    except CaseError as error:
        raise UsageError(f"The policy refused the whole cohort: {error.cause}. Use another --policy.") from None


def needs_voxels(options: Options, policy: Policy, headers: Profile) -> bool:
    """Whether the recipe depends on a survey: for calibration, or to leave unusable scans out of the median spacing.

    Only our own rules are asked beforehand. Any other policy is shown the survey.
    """
    if not isinstance(policy, Rules):
        return True
    choice = decide(options, policy, headers)[0]
    return is_calibrated(options, choice) or is_planned(options, choice)


def cohort_records(options: Options, profile: Profile, choice: Choice, trail: Trail, recipe: Recipe) -> Payloads:
    """The profile and the decision, as run.json keeps them."""
    typical = np.median(profile.spacings or [[1.0] * 3], axis=0) if recipe.spacing == "native" else recipe.spacing
    decision = {"policy": options.policy, "choice": choice, **trail.audit}
    decision |= {"run": trail.record(trail.state), "patch_size": patch_size(typical)}
    decision["recipe"] = recipe.model_dump(mode="json")
    return {"profile": inspect_cohort(options, profile).profile, "decision": decision}


def fell_back(records: Mapping[str, Any]) -> bool:
    """Whether the expert rules decided for a cohort, because its policy failed."""
    return "fallback" in records["decision"]["run"]["transitions"]


def unsurveyed(records: Mapping[str, Any]) -> list[str]:
    """The cases that the recipe was made without, because of a system failure in their survey."""
    return records["decision"].get("unsurveyed", [])


def with_unsurveyed(records: Payloads, names: Sequence[str]) -> Payloads:
    decision = {key: value for key, value in records["decision"].items() if key != "unsurveyed"}
    return records | {"decision": decision | ({"unsurveyed": sorted(names)} if names else {})}


def is_provisional(records: Mapping[str, Any]) -> bool:
    """Whether a failure shaped the recipe, so that the next run must try what failed again."""
    return fell_back(records) or bool(unsurveyed(records))
