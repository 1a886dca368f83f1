"""The commands for one planned case."""

from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

from ... import jobs
from ...engine.resection.options import RANKER_CHOICES
from .common import show

Planned = Annotated[Path, Argument(metavar="OUT", help="The output folder of 'ctprep plan'.")]
CaseName = Annotated[str, Argument(metavar="CASE", help="As in plans.csv.")]
Surface = Annotated[
    str | None, Option(metavar="best|second|third|edited", help="By default the one that plans.csv shows.")
]


def edit(out: Planned, case: CaseName, surface: Surface = None) -> None:
    path = jobs.edit(out, case, cast(Any, surface))
    show([str(path), "Change its heights: a greater one removes more. Then run 'ctprep plan' again to check it."])


def confirm(
    out: Planned,
    case: CaseName,
    surface: Surface = None,
    force: Annotated[bool, Option("--force", help="Confirm it even if it is not admissible.")] = False,
) -> None:
    row = jobs.confirm(out, case, cast(Any, surface), force=force)
    figures = f"margin {row['margin_mm']:.2f} mm, remnant {row['remnant_ml']:.0f} mL"
    if row.get("functional_remnant_ml") is not None:
        figures += f", of which {row['functional_remnant_ml']:.0f} mL is functional"
    done = f"Confirmed the {row['surface']} surface of {case}: {figures}."
    show([done, *filter(None, [row["review"]]), "Run 'ctprep sequence', or 'ctprep plan' again, to order its cuts."])


def sequence(
    out: Planned,
    case: CaseName,
    ranker: Annotated[str | None, Option(metavar=RANKER_CHOICES, help="By default that of the last run.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Needed with another --ranker.")] = False,
) -> None:
    path = jobs.sequence(out, case, overwrite=overwrite, **{"ranker": ranker} if ranker else {})
    (row,) = (outcome.columns for outcome in jobs.open_cohort(out).outcomes if outcome.case == case)
    ours, theirs = (
        f"{row[f'{n}minutes']:.1f} min"
        + ("" if row["blood_ml"] is None else f" and {row[f'{n}blood_ml']:.0f} mL of blood")
        for n in ("", "serpentine_")
    )
    done = f"{row['cells']:,} cells: a simulated {ours}; in serpentine order, {theirs}."
    show([done, *([f"{row['blood_note'].capitalize()}."] if row.get("blood_note") else []), str(path)])
