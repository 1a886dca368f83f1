"""Names for studies, files and structures that say nothing about the patient."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, count
from pathlib import Path

from .scrubbing import Identity, Scrubber

_NAMES = ("PatientName", "OtherPatientNames", "PatientBirthName", "PatientMotherBirthName")
_IDS = ("PatientID", "OtherPatientIDs", "AccessionNumber", "MedicalRecordLocator", "AdmissionID")
_DATES = (
    *(f"{kind}Date" for kind in ("PatientBirth", "Study", "Series", "Acquisition", "Content", "InstanceCreation")),
    *("AcquisitionDateTime", "StructureSetDate"),
)
_PLAIN_WORDS = re.compile(
    "acq|axial|cor|dcm|dic|dicom|example|file|frame|ima|image|img|instance|labels?|masks?|mha|mhd|multi|nii|nrrd|"
    "rtss|rtstruct|sag|scan|seg|segmentation|series|slice|struct|[a-z]{1,2}"
)
_MAY_IDENTIFY = re.compile(r"[1-9]\d{5}|\d+([-_.])\d\d?\1\d\d")


@lru_cache(1024)
def pseudonym(*identifiers: str) -> str:
    """A hash of identifiers that is the same on every run. UIDs often hold a date, so they are never stored."""
    return hashlib.sha256("\\".join(identifiers).encode(errors="replace")).hexdigest()[:12]


def file_tag(path: Path | str) -> str:
    """The eight digits that stand for a path everywhere but in sources.csv."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:8]


def identity_of(path: Path | str) -> Identity | None:
    """The patient's names, IDs and dates in a DICOM file, or None if it cannot be read."""
    from .headers.tags import quietly, read_start

    with suppress(Exception), quietly():
        tags = read_start(path, (*_NAMES, *_IDS, *_DATES, "OtherPatientIDsSequence"))
        names, ids, dates = (
            [v for k in keys for v in tags.text(k).split("\\") if v] for keys in (_NAMES, _IDS, _DATES)
        )
        ids += [other.text("PatientID") for other in tags.items("OtherPatientIDsSequence")]
        return Identity(tuple(names), tuple(ids), tuple(dates))
    return None


def scrubber_for(dicom_files: Iterable[Path | str]) -> Scrubber:
    """A scrubber for the patients of these files. One file of each study is enough."""
    return Scrubber(filter(None, map(identity_of, dicom_files)))


def identifies(dicom_files: Iterable[Path | str]) -> Callable[[str], bool]:
    """A test of whether a text holds a name, an ID or a date of any patient of these files."""
    return scrubber_for(dicom_files).identifies


def scrub_each(names: Sequence[str], clean: Callable[[str], str]) -> list[str]:
    """Apply `clean` to each name. Names that differed only in what it removes, such as a date, are numbered."""
    cleaned, taken = {name: clean(name) for name in names}, set()
    for name in sorted(cleaned, key=lambda name: (cleaned[name] != name, name)):
        options = chain([cleaned[name]], (f"{cleaned[name]} {n}" for n in count(2)))
        cleaned[name] = name if cleaned[name] == name else next(o for o in options if o.casefold() not in taken)
        taken.add(cleaned[name].casefold())
    return [cleaned[name] for name in names]


def scrub_for(text: str, dicom: str) -> str:
    """A file's name without the identifiers of a DICOM file's patient. If that cannot be read, nothing is kept."""
    identity = identity_of(dicom)
    return re.sub(r"^(x[\W_]+)+(?=\w)", "", Scrubber([identity]).scrub(text)) if identity else "mask"


def name_file(path: Path | str) -> str:
    """How messages name a file: by its tag, and by its own name too where that is plainly harmless."""
    name, tagged = os.path.basename(path), f"{file_tag(path)} in sources.csv"
    is_plain = all(map(_PLAIN_WORDS.fullmatch, re.findall(r"[^\W\d_]+", name.casefold())))
    is_plain = is_plain and not _MAY_IDENTIFY.search(name) and scrubber_for([path]).scrub(name) == name
    return f"{name} ({tagged})" if is_plain else f"file {tagged}"
