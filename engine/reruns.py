"""The rules for running a job in a folder that already holds results.

Other options or another input are refused, unless the user asks to overwrite. A stored result leaves the cohort only
when a new one replaces it or its input is gone, and then goes to `retired/`.
"""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

from ..storage.cases import Case, Dataset
from ..storage.errors import UsageError
from ..storage.files import replacing
from .corrections.verdicts import VERDICTS_FILE
from .flow import Flow
from .options import parameters
from .outcome import Outcome
from .records import BrokenRecords, CaseRecords
from .results_folder import ResultsFolder
from .roster import ROSTER_FILE, SOURCES_FILE, Inputs, Roster, recorded_inputs, write_sources
from .splits import Arrivals, Dealt, patients_of, with_newcomers

RUN_FILE = "run.json"
_KEPT = "this is an earlier run's result, since the latest attempt gave none"
_OVERWRITE = "choose another OUT, or give --overwrite to move the earlier results to retired/"


class Rerun:
    """Applies these rules to one run. Creating it raises UsageError if the options are not the cohort's.

    Args:
        run: The folder's run.json, or an empty mapping.
        settings: This run's options, as run.json will record them.
        arguments: The class that declares them. An option that the cohort's release lacked had its default.
    """

    def __init__(
        self,
        folder: ResultsFolder,
        run: Mapping[str, Any],
        settings: Mapping[str, Any],
        arguments: type,
        inputs: Inputs,
        overwrite: bool,
    ) -> None:
        self.folder, self.inputs, self.overwrite = folder, inputs, overwrite
        self._stored = set(folder.stored_cases())
        self.earlier = {key: run[key] for key in run if key != "cases" and self._stored and run["cases"]}
        """What run.json said of the cohort as a whole. Empty if there is no result to protect."""
        self._outcomes = [Outcome(**entry) for entry in run["cases"]] if self.earlier else []
        self._good = {o.case: o for o in self._outcomes if o.is_complete and o.case in self._stored}
        self._before: Inputs = {} if self.earlier else inputs
        with suppress(UsageError):
            self._before = self._before or recorded_inputs(folder.root)
        self.has_other_input = bool(self._before) and _places(self._before) != _places(inputs)
        defaults = {name: parameter.default for name, parameter in parameters(arguments).items() if name in settings}
        before = json.loads(json.dumps(defaults, default=lambda _: None)) | self.earlier.get("options", {})
        changed = _changed_options(before, settings, arguments)
        if self.earlier and not overwrite and changed:
            then, now = (", ".join(_words(name, given.get(name)) for name in changed) for given in (before, settings))
            raise UsageError(f"{folder.root} was made with {then}; this run has {now}. Give its options, {_OVERWRITE}.")
        self._renames = overwrite and (self.has_other_input or "images" in changed)
        self.roster = Roster.read(folder, self._outcomes)
        dealt = self.earlier["dealt"] if "dealt" in self.earlier else patients_of(folder, self._outcomes)
        self._folds = {"dealt": dealt, "arrivals": self.earlier.get("arrivals", [])}
        is_afresh = overwrite and self.has_other_input
        self.entries: dict[str, Any] = {"dealt": {}, "arrivals": []} if is_afresh else dict(self._folds)
        """What run.json takes over from the earlier cohort."""
        self._is_undone = self._sees_part = self._is_concluded = self._is_replay = False
        self._flow: Flow | None = None
        self._kept: dict[str, Outcome | None] = {}
        self._copies: dict[str, Path] = {}

    def refuse_other_input(self, remedy: str = "") -> None:
        """Raise UsageError if the input's path is not the cohort's."""
        if self.has_other_input and not self.overwrite:
            before, now = (" and ".join(inputs.values()) for inputs in (self._before, self.inputs))
            raise UsageError(f"{self.folder.root} was made from {before}, not {now}. Name that, {_OVERWRITE}.{remedy}")

    def borrow(self, original: ResultsFolder, outcomes: Sequence[Outcome], dealt: Dealt, arrivals: Arrivals) -> None:
        """Have a replay know its cases by the original's names, splits and folds."""
        self.roster, self._is_replay = Roster.read(original, outcomes), True
        self.entries |= {"dealt": dealt, "arrivals": arrivals}

    def admit(self, dataset: Dataset) -> Dataset:
        """Give the cases that discovery found the names and splits that the cohort knows them by."""
        self._sees_part = dataset.is_partial and not self.overwrite
        if self._renames and not self._is_replay:
            self.roster = Roster({})
        return self.roster.admit(dataset, self.inputs, afresh=self.overwrite and not self._is_replay)

    def outdate(self) -> None:
        """Note that the job has decided anew for the whole cohort, though its options are the same."""
        self._good = {}

    def guard(self, flow: Flow, cases: Sequence[Case]) -> Flow:
        """The flow to run. Input at another path is refused here, unless it holds each earlier case unchanged."""
        self._flow = flow = replace(flow, overwrite=self.overwrite, outdated=frozenset(self._stored - set(self._good)))
        found, names = {case.name: case for case in cases}, sorted(self._good or self._stored)

        def is_unchanged(name: str) -> bool:
            return name in found and flow.resume(self.folder, found[name], rehash=True) is not None

        if self.has_other_input and not self.overwrite:
            for name in filterfalse(is_unchanged, names):
                self.refuse_other_input(f" It cannot have just moved, since {name} is missing from it or differs.")
        elif not (self._before or self.overwrite or any(map(is_unchanged, names))):
            cause = f"{self.folder.root} has no readable {SOURCES_FILE}, and none of its cases is in this input"
            raise UsageError(f"{cause}. Name its input, {_OVERWRITE}.")
        return flow

    def begin(self, cases: Sequence[Case], is_redoing: bool) -> None:
        """Record this run's cases. An overwrite that `is_redoing` some first copies the cohort's files to retired/."""
        root = self.folder.root
        for name in (RUN_FILE, SOURCES_FILE, ROSTER_FILE) if self.overwrite and self._good and is_redoing else ():
            if (root / name).exists():
                self._copies[name] = self.folder.retired_path(name)
                with replacing(self._copies[name], private=name == SOURCES_FILE) as temporary:
                    shutil.copyfile(root / name, temporary)
        if self._copies and self.has_other_input and (root / VERDICTS_FILE).exists():  # they were on other scans
            self._copies[VERDICTS_FILE] = (root / VERDICTS_FILE).rename(self.folder.retired_path("verdicts.jsonl"))
        self.roster.write(root)
        write_sources(root, self.inputs, cases)

    def listed(self, outcomes: Mapping[str, Outcome]) -> list[Outcome]:
        """What the cohort lists, given this run's outcomes: a good stored result stays until it is replaced."""
        keeps_absent = self._is_undone or self._sees_part or not (self.overwrite or self._is_concluded)
        names = [*outcomes, *(name for name in self._good if keeps_absent and name not in outcomes)]
        return self.roster.place(
            self._listed(outcomes[name]) if name in outcomes else self._good[name] for name in names
        )

    def _listed(self, outcome: Outcome) -> Outcome:
        name, is_pending = outcome.case, outcome.state == "pending"
        if outcome.is_complete or name not in self._stored:
            return outcome
        if self._is_undone or (is_pending and not self.overwrite):
            kept = self._good.get(name)
        elif is_pending or (self.overwrite and (self.has_other_input or outcome.state == "quarantined")):
            kept = None
        else:
            if name not in self._kept:
                self._kept[name] = self._flow and self._flow.kept(self.folder, name)
            kept = self._kept[name]
        if kept is None:
            return outcome
        if is_pending:  # its store may be replaced at any moment, so its seal is not known
            return replace(kept_after(kept, outcome), seal="", resumed=False)
        return kept_after(kept, outcome)

    def conclude(self, outcomes: Mapping[str, Outcome]) -> tuple[list[str], list[str]]:
        """Decide what the finished run leaves. Returns the cases to retire once run.json is written, and notes."""
        self._is_concluded = True
        listed = [outcome for outcome in self.listed(outcomes) if outcome.is_complete]
        if not listed and self._copies and self._is_untouched():
            self._undo()
            return [], ["No case completed, so nothing was overwritten: the cohort keeps its options and results."]
        refused = {name for name, outcome in outcomes.items() if self.overwrite and outcome.state == "quarantined"}
        unseen = {name for name in self._good if self._sees_part and name not in outcomes}
        leaving = sorted(name for name in self._stored - unseen if name not in outcomes or name in refused)
        replaced = sum(o.is_complete and not o.resumed and name in self._stored for name, o in outcomes.items())
        self.roster.write(self.folder.root)
        self.entries["arrivals"] = with_newcomers(self.entries["arrivals"], patients_of(self.folder, listed))
        members = self.roster.members
        kept = sum(outcome.attempt not in (None, "pending") for outcome in listed)
        leaks = sum(o.case in members and o.split != members[o.case].split for o in listed)
        counts = {
            "Earlier results that were replaced, and are now in retired/": replaced,
            "Earlier results whose input is gone or unusable, and that are now in retired/": len(leaving),
            "Earlier results that stay in the cohort, since the attempt to replace them gave none": kept,
            "Earlier results that stay in the cohort, since their input may be in what could not be read": len(unseen),
            "Cases moved to val or test, because a scan there has the same voxels": leaks,
        }
        return leaving, [f"{what}: {count}." for what, count in counts.items() if count]

    def _is_untouched(self) -> bool:
        """A worker can commit a case and die before it says so."""
        with suppress(OSError, BrokenRecords):
            return all(o.seal in ("", CaseRecords.read(self.folder.store(n))[1]) for n, o in self._good.items())
        return False

    def _undo(self) -> None:
        self._copies.pop(RUN_FILE).unlink()
        if VERDICTS_FILE in self._copies:
            self._copies[VERDICTS_FILE].replace(self.folder.root / VERDICTS_FILE)
        for name in (SOURCES_FILE, ROSTER_FILE):
            if name in self._copies:
                self._copies[name].replace(self.folder.root / name)
            else:
                (self.folder.root / name).unlink()
        self.entries = {key: self.earlier[key] for key in ("options", "records")} | self._folds
        self._is_undone = True
        self.roster = Roster.read(self.folder, self._outcomes)


def kept_after(kept: Outcome, attempt: Outcome) -> Outcome:
    """How a stored result is listed when a newer attempt has not replaced it."""
    review = [*(note for note in kept.review if note != _KEPT), *[_KEPT] * (attempt.state != "pending")]
    run = kept.run | {key: value for key, value in attempt.run.items() if key in ("category", "traceback")}
    return replace(kept, attempt=attempt.state, reason=attempt.reason, remedy=attempt.remedy, review=review, run=run)


def _places(inputs: Inputs) -> dict[str, str]:
    return {name: os.path.realpath(path) for name, path in inputs.items()}


def _changed_options(before: Mapping[str, Any], now: Mapping[str, Any], arguments: type) -> list[str]:
    """The names of the options that differ. One that only admits more cases does not count when first given."""
    admitting = {name for name, parameter in parameters(arguments).items() if parameter.option.only_admits}
    changed = (name for name, value in json.loads(json.dumps(now)).items() if before.get(name) != value)
    return [name for name in changed if name not in admitting or before.get(name)]


def _words(name: str, value: Any) -> str:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{'' if value else 'no-'}{flag}"
    if value in (None, (), [], {}):
        return f"no --{flag}"
    if isinstance(value, dict):
        value = [
            f"{key}={item}" for key, items in value.items() for item in (items if type(items) is list else [items])
        ]
    return f"--{flag} {','.join(map(str, value)) if isinstance(value, list | tuple) else value}"
