"""Summarise each class over the cohort, with 95% intervals from resampling the patients."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...storage.grid import Array

DRAWS = 2000
FEWEST_PATIENTS = 5
"""With fewer, a resampled interval would be far too narrow, and none is given."""
STATISTICS = ("dice", "hd95_mm", "surface_dice", "volume_error_ml", "lesion_sensitivity", "lesion_precision")
SUMMARY_COLUMNS = (
    *("class", "cases", "patients", "cases_missed", "cases_invented"),
    *(name + ending for name in STATISTICS for ending in ("", "_low", "_high")),
)
_WEIGHTS_AT_ONCE = 1 << 21

Row = Mapping[str, Any]


def summarise(scores: Iterable[tuple[str, Row]]) -> Iterator[dict[str, Any]]:
    """A row of summary.csv for each class, from the rows of scores.csv, each with its patient."""
    by_class = defaultdict(list)
    for patient, row in scores:
        by_class[row["class"]].append((patient, row))
    for name, entries in by_class.items():
        rows = [row for _, row in entries]
        patients, owners = np.unique([patient for patient, _ in entries], return_inverse=True)
        summary: dict[str, Any] = {"class": name, "cases": len(rows), "patients": len(patients)}
        summary["cases_missed"] = sum(not row["predicted_lesions"] for row in rows)
        summary["cases_invented"] = sum(not row["lesions"] for row in rows)
        columns = {key: np.array([row[key] for row in rows], float) for key in rows[0] if key != "class"}
        draws = [_statistics(columns, weights[:, owners]) for weights in _weights(len(patients))]
        for n, statistic in enumerate(STATISTICS):
            estimate, *others = np.concatenate([draw[n] for draw in draws])
            valid = [value for value in others if not np.isnan(value)]
            ends = np.quantile(valid, [0.025, 0.975], method="nearest") if valid else [np.nan] * 2
            for ending, value in zip(("", "_low", "_high"), (estimate, *ends), strict=True):
                summary[statistic + ending] = "" if np.isnan(value) else round(float(value), 6)
        yield summary


def _weights(patients: int) -> Iterator[Array]:
    """How often each patient is drawn, a draw a row. The first row is the cohort itself."""
    yield np.ones((1, patients), int)
    rng, step = np.random.default_rng(0), max(_WEIGHTS_AT_ONCE // patients, 1)
    for done in range(0, DRAWS if patients >= FEWEST_PATIENTS else 0, step):
        rows = min(step, DRAWS - done)
        picks = rng.integers(patients, size=(rows, patients)) + patients * np.arange(rows)[:, None]
        yield np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape)


def _statistics(columns: Mapping[str, Array], weights: Array) -> Sequence[Array]:
    """Each of `STATISTICS`, for each row of weights on the cases."""
    cases, sums = weights.sum(axis=1), {key: weights @ values for key, values in columns.items()}
    with np.errstate(invalid="ignore"):
        sensitivity = sums["lesions_found"] / sums["lesions"]
        precision = 1 - sums["false_lesions"] / sums["predicted_lesions"]
    distances = np.where(np.isnan(columns["hd95_mm"]), np.inf, columns["hd95_mm"])
    order = np.argsort(distances)
    ranks = weights[:, order].cumsum(axis=1)
    middles = (distances[order][(ranks > rank[:, None]).argmax(axis=1)] for rank in ((cases - 1) // 2, cases // 2))
    dice, surface_dice, volume_error = (sums[key] / cases for key in ("dice", "surface_dice", "volume_error_ml"))
    return dice, np.add(*middles) / 2, surface_dice, volume_error, sensitivity, precision
