"""A cohort's memory of its cases: the name, split and patient that each was given.

Discovery looks only at the input, so a namesake or a missing list can change what it says of a case. The roster
recognises each case that has had a result, and gives it back what it had.
"""

import csv
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, count, takewhile
from pathlib import Path

from pydantic import TypeAdapter

from ..storage.archives.scratch import origins
from ..storage.cases import Case, Dataset, Split, volume_stem
from ..storage.dicom.patients import stated_patient
from ..storage.dicom.privacy import file_tag
from ..storage.errors import CaseError, UsageError
from ..storage.files import digest, replacing
from ..storage.formats.tables import write_table
from .outcome import Outcome
from .results_folder import ResultsFolder

ROSTER_FILE, SOURCES_FILE = "roster.json", "sources.csv"
SPLITS: tuple[Split, ...] = ("train", "val", "test")
"""From the least held out to the most."""

Inputs = Mapping[str, str]
"""The paths that a job was given, by the names of its arguments."""

_MARKED_FILES = 8
_SAMPLE_BYTES = 4096
_LEAK = "it was moved out of"


@dataclass
class Member:
    """What is remembered of one case. Paths may name patients, so only their digests are."""

    split: Split
    patient: str
    """The name of the patient's first case. Folds follow from it."""
    paths: list[str] = field(default_factory=list)
    """Digests of where its first few files lie within the input."""
    sample: str = ""
    """A digest of a few bytes of its scan, which tells a file that has moved from a namesake."""
    found_in: Split | None = None
    """The split that the input gave it last time."""
    voxels: str = ""
    """Equal for copies of one scan."""
    was_stored: bool = False


_MEMBERS = TypeAdapter(dict[str, Member])


class Roster:
    """The members by name, oldest first. One whose input is gone stays, so that nobody else takes its name."""

    def __init__(self, members: dict[str, Member]) -> None:
        self.members = members

    @staticmethod
    def read(folder: ResultsFolder, outcomes: Sequence[Outcome]) -> "Roster":
        """The cases of a folder that have had a result. Without roster.json, its `outcomes` and sources.csv tell."""
        try:
            members = _MEMBERS.validate_json((folder.root / ROSTER_FILE).read_bytes())
        except (FileNotFoundError, ValueError):
            members = _from_tables(folder.root, outcomes)
        for outcome in outcomes:
            if outcome.voxels and outcome.case in members:
                members[outcome.case].voxels = outcome.voxels
        for name in members.keys() & folder.stored_cases():
            members[name].was_stored = True
        return Roster({name: member for name, member in members.items() if member.was_stored})

    def write(self, root: Path) -> None:
        with replacing(root / ROSTER_FILE) as temporary:
            temporary.write_bytes(_MEMBERS.dump_json(self.members))

    def admit(self, dataset: Dataset, inputs: Inputs, afresh: bool = False) -> Dataset:
        """Give known cases their names and splits back, and enrol the others under names that are free.

        With `afresh`, splits and patients are the input's, and members that are not in it are forgotten.
        """
        mark = _marker(inputs)
        seen = [Member(c.split, "", list(map(mark, _files(c))), _sample(c), c.split) for c in dataset.cases]
        known = self._recognise(dataset.cases, seen)
        if afresh:
            self.members = {name: self.members[name] for name in sorted(known.values())}
        names = self._name(dataset.cases, known)
        cases = [replace(case, name=name) for case, name in zip(dataset.cases, names, strict=True)]
        groups = defaultdict(list)
        for n, case in enumerate(cases):
            groups[case.patient or n].append(n)
        for group in groups.values():
            settled = self._settle([cases[n] for n in group], [seen[n] for n in group], afresh)
            for n, case in zip(group, settled, strict=True):
                cases[n] = case
        notes = dataset.notes
        pairs = zip(dataset.cases, cases, strict=True)
        if held := sorted(now.name for found, now in pairs if found.split != now.split and not found.problem):
            cause = f"The input now puts some cases in another split ({len(held)}, such as {held[0]})."
            notes += (f"{cause} They stay where the cohort has them or their patient; --overwrite follows the input.",)
        return replace(dataset, cases=sorted(cases, key=lambda case: case.name), notes=notes)

    def _recognise(self, cases: Sequence[Case], seen: Sequence[Member]) -> dict[int, str]:
        """The member that each known case is, by the case's position. The surest evidence is tried first."""
        owners, samples = defaultdict(list), defaultdict(list)
        for name, member in self.members.items():
            samples[member.sample].append(name)
            for path in member.paths:
                owners[path].append(name)
        uses = Counter(path for now in seen for path in set(now.paths))

        def same_name(case: Case, now: Member) -> Iterable[str]:
            member = self.members.get(case.name)
            is_it = member and (case.is_named or not member.paths or set(member.paths) & set(now.paths))
            return [case.name] if is_it else []

        def same_place(case: Case, now: Member) -> Iterable[str]:
            """A file that several cases share, such as a template, says nothing."""
            own = (path for path in now.paths if not case.is_named and uses[path] == 1 == len(owners.get(path, ())))
            return (owners[path][0] for path in own)

        def moved(case: Case, now: Member) -> Iterable[str]:
            """The same bytes under a name that differs only by what tells namesakes apart."""
            if case.name in self.members and (not now.sample or self.members[case.name].sample in ("", now.sample)):
                return [case.name]
            alike = samples.get(now.sample, ()) if now.sample and not case.is_named else ()
            return (name for name in alike if name in case.name or case.name in name)

        known, taken = dict[int, str](), set[str]()
        for test in (same_name, same_place, moved):
            for n, (case, now) in enumerate(zip(cases, seen, strict=True)):
                if n not in known and (name := next((x for x in test(case, now) if x not in taken), None)):
                    known[n] = name
                    taken.add(name)
        return known

    def _name(self, cases: Sequence[Case], known: Mapping[int, str]) -> list[str]:
        """A newcomer whose name a member has, in any letter case, gets a number after it."""
        reserved = {name.casefold() for name in self.members}
        taken, names = reserved | {case.name.casefold() for case in cases}, []
        for n, case in enumerate(cases):
            name = known.get(n, case.name)
            if n not in known and name.casefold() in reserved:
                name = next(free for k in count(2) if (free := f"{case.name}-{k}").casefold() not in taken)
                taken.add(name.casefold())
            names.append(name)
        return names

    def _settle(self, cases: Sequence[Case], seen: Sequence[Member], afresh: bool) -> Iterator[Case]:
        """Enrol the cases of one patient, and yield them with their split.

        A known case leaves training when the input moves it, but never enters it. A new case never moves a known one:
        a model may have been trained on that, so the patient can no longer be held out.
        """
        old = {case.name: self.members[case.name] for case in cases if case.name in self.members}
        names = [case.name for case in cases]
        patient = min([m.patient for m in old.values() if not afresh or m.patient in names] or names)
        sides = [given.split for given in (cases if afresh or not old else old.values())]
        if len(old) == len(cases):
            sides += [c.split for c in cases if not c.problem and old[c.name].found_in not in (None, c.split)]
        split = latest(sides)
        for case, now in zip(cases, seen, strict=True):
            member = self.members.setdefault(case.name, now)
            member.split, member.patient = split, patient
            if not case.problem or member is now:
                member.paths, member.sample, member.found_in = now.paths[:_MARKED_FILES], now.sample, case.split
            if member is now and SPLITS.index(case.split) > SPLITS.index(split) and not case.problem:
                cause = f"it is a {case.split} case, and its patient's {min(old)} is already a {split} case"
                remedy = f"Put it in {split} too, or give --overwrite to move all the patient's cases to {case.split}."
                yield replace(case, problem=CaseError(case.name, cause, remedy))
            else:
                yield replace(case, split=split)

    def place(self, outcomes: Iterable[Outcome]) -> list[Outcome]:
        """Fill in each outcome's split and patient. Copies of one scan share a fold, and the most held-out split."""
        outcomes = list(outcomes)
        for outcome in outcomes:
            if outcome.is_complete and (member := self.members.get(outcome.case)):
                member.voxels, member.was_stored = outcome.voxels or member.voxels, True
        leaders, sides = self._leaders(), dict[str, Split]()
        for member in self.members.values():
            leader = leaders[member.patient]
            sides[leader] = latest([member.split, sides.get(leader, "train")])
        sizes = Counter(member.patient for member in self.members.values())

        def placed(outcome: Outcome) -> Outcome:
            if not (member := self.members.get(outcome.case)):
                return outcome
            leader, patient = leaders[member.patient], member.patient
            split, review = sides[leader], [note for note in outcome.review if not note.startswith(_LEAK)]
            if not outcome.is_complete:
                split = outcome.split
            elif split != member.split:
                review.append(
                    f"{_LEAK} {member.split}: a {split} case has had the same voxels as a scan of its patient"
                )
            return replace(
                outcome,
                split=split,
                review=review,
                patient=patient if sizes[patient] > 1 or patient != outcome.case else "",
                same_scan=leader if leader != patient else "",
            )

        return list(map(placed, outcomes))

    def _leaders(self) -> dict[str, str]:
        """For each patient, the oldest one to whom copies of a scan link them."""
        patients, owners = list(dict.fromkeys(member.patient for member in self.members.values())), defaultdict(set)
        for member in self.members.values():
            owners[member.voxels].add(member.patient)
        places = {patient: n for n, patient in enumerate(patients)}
        linked = [group for voxels, group in owners.items() if voxels and len(group) > 1]
        while apart := [group for group in linked if len({places[patient] for patient in group}) > 1]:
            for group in apart:
                places |= dict.fromkeys(group, min(places[patient] for patient in group))
        return {patient: patients[n] for patient, n in places.items()}


def latest(splits: Iterable[str]) -> Split:
    """The most held-out of these splits."""
    given = set(splits)
    return "test" if "test" in given else "val" if "val" in given else "train"


def _files(case: Case) -> Iterator[Path]:
    """The first file of each scan, and then of each mask."""
    parts = [*case.scans, *(mask for scan in case.scans for mask in scan.masks)]
    return (file for part in parts for file in part.files[:1])


def _marker(inputs: Inputs) -> Callable[[Path | str], str]:
    """A function from a file to a digest of its place in the input, which moving the input or converting it keeps."""
    roots = [os.path.join(os.path.dirname(path) if os.path.isfile(path) else path, "") for path in inputs.values()]

    origin = origins()

    def mark(found: Path | str) -> str:
        file = origin(found)
        within = (f"{n}/{str(file).removeprefix(root)}" for n, root in enumerate(roots) if str(file).startswith(root))
        folder, name = os.path.split(next(within, file))
        return digest(f"{folder}/{volume_stem(name) or name}".encode(errors="backslashreplace"))[:16]

    return mark


def _sample(case: Case) -> str:
    """A digest of a few bytes of a case's last scan, which in a pair is the moving one. Empty if unreadable."""
    with suppress(OSError, IndexError):
        if not (case.is_named or case.problem) and (path := case.scans[-1].files[-1]).is_file():
            with path.open("rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                return digest(b"%d %s" % (size, os.pread(file.fileno(), _SAMPLE_BYTES, size // 2)))[:16]
    return ""


def _from_tables(root: Path, outcomes: Sequence[Outcome]) -> dict[str, Member]:
    """The members of a cohort that the first release made, or whose roster is lost."""
    members = {o.case: Member(latest([o.split]), o.patient or o.case) for o in outcomes}
    with suppress(UsageError):
        mark = _marker(recorded_inputs(root))
        for row in _read_sources(root):
            member = members.get(row["case"]) or members.get(row["case"].removeprefix("'"))
            if member and len(member.paths) < _MARKED_FILES:
                member.paths.append(mark(row["file"]))
    return members


def write_sources(root: Path, inputs: Inputs, cases: Sequence[Case]) -> None:
    """Write sources.csv: the job's inputs, and then every file of every case. Only its owner can read it."""
    given, origin = ({"file": path, "scan": name} for name, path in inputs.items()), origins()
    rows = (
        {"case": case.name, "file": origin(file), "scan": scan.subject, "tag": file_tag(file), "patient_id": patient}
        for case in cases
        for scan, patient in zip(case.scans, map(stated_patient, case.scans), strict=True)
        for part in (scan, *scan.masks)
        for file in part.files
    )
    write_table(root / SOURCES_FILE, ["case", "file", "scan", "tag", "patient_id"], chain(given, rows), private=True)


def recorded_inputs(root: Path) -> dict[str, str]:
    """The inputs of the run that wrote `root`. Empty if sources.csv is missing."""
    return {row["scan"]: row["file"] for row in takewhile(lambda row: not row["case"], _read_sources(root))}


def recorded_files(root: Path, cases: Collection[str]) -> dict[str, list[str]]:
    """The input files of each of these cases, as far as sources.csv lists them."""
    files = defaultdict(dict)
    for row in _read_sources(root):
        if (case := row["case"]) in cases or (case := case.removeprefix("'")) in cases:
            files[case][row["file"]] = None
    return {case: list(own) for case, own in files.items()}


def _read_sources(root: Path) -> Iterator[dict[str, str]]:
    try:
        with (root / SOURCES_FILE).open(newline="", encoding="utf-8-sig") as file:
            yield from ({key: row[key] or "" for key in ("case", "file", "scan")} for row in csv.DictReader(file))
    except (FileNotFoundError, PermissionError):
        return
    except (KeyError, UnicodeError, csv.Error):
        raise UsageError(f"{root / SOURCES_FILE} is not as ctprep wrote it. Remove it, and give --input.") from None
