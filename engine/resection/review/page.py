"""The page of one planned case: its surfaces side by side, their scene, and the next command."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from ....storage.formats.pages import embedded
from ...liver.review.meshes import COLOURS
from ..plan import Plan
from .colours import CUT, LOSSES, REMOVED, TUMOUR
from .scene import PATH
from .standing import Standing

PAGES = "plans"
"""The folder in OUT that has a page for each case."""


def to_page(
    case: str,
    plan: Plan,
    record: Mapping[str, Any],
    standing: Standing,
    attachments: Sequence[str],
    source: str | None,
    options: Sequence[str],
) -> bytes:
    """`source` is the input of `plan` as seen from OUT, and `options` are the words that repeat its options."""
    key = [("removed", REMOVED), ("cut", CUT), ("tumor", TUMOUR), *(LOSSES.values() if record.get("roots") else ())]
    data = {
        "case": case,
        "rules": plan.rules.model_dump(),
        "standing": vars(standing),
        "surfaces": standing.rows(record),
        "cuts": record.get("cuts", []),
        "fragments": record.get("fragments", []),
        "sequence": None if standing.refusal else record["sequence"],
        "path": PATH,
        "files": list(attachments),
        "key": [*key, *((name, COLOURS[name]) for name in record.get("roots", ()))],
        "source": source,
        "options": list(options),
    }
    page, script = _assets()
    scripts = f'<script type="application/json" id="plan">{embedded(data)}</script>\n<script>{script}</script>'
    return page.replace("<!-- data -->", scripts).encode()


@cache
def _assets() -> tuple[str, ...]:
    return tuple(files(__package__ or "").joinpath(name).read_text("utf-8") for name in ("page.html", "page.js"))
