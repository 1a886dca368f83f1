"""Names for studies, files and structures that say nothing about the patient."""

import calendar
import hashlib
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .headers.tags import Tags

_IDENTIFIERS = ("PatientName", "PatientID", "AccessionNumber")
_PLAIN_WORDS = re.compile(
    "acq|axial|cor|dcm|dic|dicom|example|file|frame|ima|image|img|instance|labels?|masks?|mha|mhd|multi|nii|nrrd|"
    "rtss|rtstruct|sag|scan|seg|segmentation|series|slice|struct|[a-z]{1,2}"
)
_DAY = r"(?:[12]\d|3[01]|0?[1-9])"
_MONTH = f"(?:{'|'.join(f'{month[:3]}(?:{month[3:]})?' for month in calendar.month_name[1:])}|sept|mai|okt|dez)"
_DATE = re.compile(
    rf"[1-9]\d{{5}}|\d\d?[-_./]\d\d?[-_./](19|20)\d\d|(19|20)\d\d[-_./]\d\d?[-_./]\d\d?"
    rf"|(?<![^\W_]){_DAY}([-./]){_DAY}\3\d\d(?!\d)|(?<![^\W_]){_DAY}[\W_]*{_MONTH}[\W_]*\d\d"
    rf"|(?<![a-z]){_MONTH}[\W_]*({_DAY}[\W_]+)?(19|20)\d\d",
    re.IGNORECASE,
)
_ANATOMY = re.compile(
    "abdomen|adrenal|aorta|bladder|body|bone|brain|breast|chest|colon|head|heart|kidney|left|lesion|liver|lung|neck|"
    r"pancreas|pelvis|portal|prostate|rectum|right|spine|spleen|thorax|tumou?r|[cgp]tv|[clr]t|seg|\d\d"
)
"""In research data a name is often "Liver 12". Such words tell nothing, and structures need them."""
_WORD_BREAK = r"(?:(?<![^\W_])|(?![^\W_])|(?<=\d)(?=\D)|(?<=\D)(?=\d)|(?<=[^\W\d_A-Z])(?=[A-Z]))"
_DISTINCT_LETTERS = 6
"""A name this long is taken out even from inside a word."""


@lru_cache(1024)
def pseudonym(*identifiers: str) -> str:
    """The same for the same identifiers, on every run. UIDs often hold a date, so they are never stored."""
    return hashlib.sha256("\\".join(identifiers).encode(errors="replace")).hexdigest()[:12]


def file_tag(path: Path | str) -> str:
    """What stands for a path outside sources.csv."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:8]


def scrub(text: str, tags: "Tags") -> str:
    """Free text without the patient's name or ID, or a date."""
    parts = {part.strip() for keyword in _IDENTIFIERS for part in re.split(r"[\^=]", tags.text(keyword))}
    words = re.split(r"[\^=,\s]+", tags.text("PatientName"))
    parts |= {part for word in words for part in ([word] if re.search(r"\d", word) else re.split(r"[\W_]", word))}
    for part in sorted(parts, key=lambda part: (-len(part), part)):
        if len(part) > 1 and not _ANATOMY.fullmatch(part.casefold()):
            edge = "" if len(part) >= _DISTINCT_LETTERS else _WORD_BREAK
            text = re.sub(f"{edge}(?i:{re.escape(part)}){edge}", "x", text)
    return re.sub(rf"\d*(?:{_DATE.pattern})\d*", "x", text, flags=re.IGNORECASE)


def scrub_each(names: Sequence[str], clean: Callable[[str], str]) -> list[str]:
    """Names that differed, as by their dates, still differ once they are `clean`."""
    cleaned, taken = {name: clean(name) for name in names}, set()
    for name in sorted(cleaned, key=lambda name: (cleaned[name] != name, name)):
        options = chain([cleaned[name]], (f"{cleaned[name]} {n}" for n in count(2)))
        cleaned[name] = name if cleaned[name] == name else next(o for o in options if o.casefold() not in taken)
        taken.add(cleaned[name].casefold())
    return [cleaned[name] for name in names]


def scrub_for(text: str, dicom: str) -> str:
    """As `scrub`, for the patient of a DICOM file. If that cannot be read, nothing of the text is kept."""
    reader = import_module(".headers.tags", __package__)
    with suppress(Exception), open(dicom, "rb") as file, reader.quietly():
        return re.sub(r"^(x[\W_]+)+(?=\w)", "", scrub(text, reader.read_tags(file, _IDENTIFIERS)[0]))
    return "mask"


def name_file(path: Path | str) -> str:
    """How messages name a file: by its tag, and by its own name too where that is plainly harmless."""
    name, tagged = os.path.basename(path), f"{file_tag(path)} in sources.csv"
    is_plain = not _DATE.search(name) and all(map(_PLAIN_WORDS.fullmatch, re.findall(r"[^\W\d_]+", name.casefold())))
    reader = import_module(".headers.tags", __package__)
    with suppress(Exception), open(path, "rb") as file, reader.quietly():
        is_plain = is_plain and scrub(name, reader.read_tags(file, _IDENTIFIERS)[0]) == name
    return f"{name} ({tagged})" if is_plain else f"file {tagged}"
