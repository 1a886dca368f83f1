"""Names for studies, files and structures that say nothing about the patient."""

import hashlib
import os
import re
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .tags import Tags

_IDENTIFIERS = ("PatientName", "PatientID", "AccessionNumber")
_PLAIN_WORDS = re.compile(
    "acq|axial|cor|dcm|dic|dicom|example|file|frame|ima|image|img|instance|labels?|masks?|mha|mhd|multi|nii|nrrd|"
    "rtss|rtstruct|sag|scan|seg|segmentation|series|slice|struct|[a-z]{1,2}"
)
_DATE = re.compile(r"[1-9]\d{5}|\d\d?[-_.]\d\d?[-_.](19|20)\d\d|(19|20)\d\d[-_.]\d\d?[-_.]\d\d?")


@lru_cache(1024)
def pseudonym(*identifiers: str) -> str:
    """The same for the same identifiers, on every run. UIDs often hold a date, so they are never stored."""
    return hashlib.sha256("\\".join(identifiers).encode(errors="replace")).hexdigest()[:12]


def file_tag(path: Path | str) -> str:
    """What stands for a path outside sources.csv."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:8]


def scrub(text: str, tags: "Tags") -> str:
    """Free text without the patient's name or ID, or a date."""
    parts = [part.strip() for keyword in _IDENTIFIERS for part in re.split(r"[\^=]", tags.text(keyword))]
    for part in sorted((part for part in parts if len(part) > 1), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(part)}(?![^\W_])", "x", text, flags=re.IGNORECASE)
    return re.sub(rf"\d*(?:{_DATE.pattern})\d*", "x", text)


def scrub_for(text: str, dicom: str) -> str:
    """As `scrub`, for the patient of a DICOM file. If that cannot be read, nothing of the text is kept."""
    reader = import_module(".tags", __package__)
    with suppress(Exception), open(dicom, "rb") as file, reader.quietly():
        return re.sub(r"^(x[\W_]+)+(?=\w)", "", scrub(text, reader.read_tags(file, _IDENTIFIERS)[0]))
    return "mask"


def name_file(path: Path | str) -> str:
    """How messages name a file: by its tag, and by its own name too where that is plainly harmless."""
    name, tagged = os.path.basename(path), f"{file_tag(path)} in sources.csv"
    is_plain = not _DATE.search(name) and all(map(_PLAIN_WORDS.fullmatch, re.findall(r"[^\W\d_]+", name.casefold())))
    reader = import_module(".tags", __package__)
    with suppress(Exception), open(path, "rb") as file, reader.quietly():
        is_plain = is_plain and scrub(name, reader.read_tags(file, _IDENTIFIERS)[0]) == name
    return f"{name} ({tagged})" if is_plain else f"file {tagged}"
