"""The plan for one case: its surfaces, which one is selected, and the cutting order if that one is confirmed."""

from pydantic import BaseModel, ConfigDict

from ...kernels.cutting import Simulator
from ...storage.errors import CaseError
from .bezier import Patches
from .inputs import Inputs
from .options import Options, find_ranker
from .rules import METHOD, Rules
from .search.propose import BEST, propose
from .sequence.cells import Sheet, why_no_blood
from .sequence.rankers import RANKERS, nearest_first, search, shielded

EDITED, CONFIRMED = "edited", "confirmed"
UNCONFIRMED = "no surface has been confirmed"


class Plan(BaseModel):
    """Every decision about one case. Execution and replay need only this and the masks."""

    model_config = ConfigDict(frozen=True)

    method: int = 1
    rules: Rules
    masks: str
    """The digest of the anatomy."""
    surfaces: dict[str, Patches]
    selected: str
    """The confirmed surface, or else the edited one, or else the best."""
    is_confirmed: bool
    refusal: str
    """Why there is no cutting order, or "" if there is one."""
    ranker: str
    order: tuple[int, ...]
    """The cells to cut or seal, by their numbers in the simulator."""


def resolve(options: Options, inputs: Inputs) -> Plan:
    """Propose surfaces, add the user's edit, and order the cuts of a surface whose confirmation still holds."""
    rules, masks, word = Rules.of(options), inputs.anatomy.digest, inputs.confirmation
    assess, order = inputs.assessor(rules), []
    surfaces = propose(assess) | ({EDITED: inputs.edit} if inputs.edit else {})
    selected = EDITED if inputs.edit else BEST
    refusal = word.staleness(masks, rules, inputs.edit) if word else UNCONFIRMED
    is_confirmed = not refusal
    if word and is_confirmed:
        selected = word.name if surfaces.get(word.name) == word.patch else CONFIRMED
        surfaces[selected] = word.patch
        if sheet := Sheet.of(inputs.anatomy, assess(word.patch).cuts):
            order = _ordered(Simulator(sheet.tissue, sheet.vessel), str(options.ranker))
        else:
            refusal = "the confirmed surface cuts through less than a cell of liver"
    return Plan(
        method=METHOD,
        rules=rules,
        masks=masks,
        surfaces=surfaces,
        selected=selected,
        is_confirmed=is_confirmed,
        refusal=refusal or "",
        ranker=str(options.ranker),
        order=tuple(order),
    )


def _ordered(simulator: Simulator, ranker: str) -> list[int]:
    if RANKERS.get(ranker) is search and why_no_blood(simulator):
        return nearest_first(simulator)
    try:
        return shielded(simulator, find_ranker(ranker))
    except Exception as error:
        if ranker in RANKERS:
            raise
        cause = f"it raised {type(error).__name__}: {str(error)[:200]}"
        raise CaseError(f"ranker {ranker}", cause, "Mend it, or use another --ranker.", "policy_failure") from None
