"""Find patients' names, IDs and dates in free text, however they are spelt, and take them out.

Both the identifiers and each stretch of the text are reduced to a key, such as "muller" for Müller, Mueller and
MULLER. Keys are looked up in sets, so a search costs the same for one patient as for thousands.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

Span = tuple[int, int]

_HARMLESS = re.compile(
    "abdomen|adrenal|aorta|bladder|body|bone|brain|breast|chest|colon|head|heart|kidney|left|lesion|liver|lung|neck|"
    r"pancreas|pelvis|portal|prostate|rectum|right|spine|spleen|thorax|tumou?r|[cgp]tv|[clr]t|seg|\d\d|"
    "case|image|labels?|masks?|patient|scan|subject|test|train|volume"
)
"""In research data a name is often "Liver 12". Such words identify nobody, and structures and files need them."""
_DISTINCT = 6
"""An identifier of this many characters is also found inside a word, or with separators in it."""
_LONGEST = 80
_ROMANISATIONS = [
    (re.compile(spellings), sound)
    for spellings, sound in [
        ("t?sch|t?ch|kh|sh|zh", "h"),
        ("w|ff?$", "v"),
        ("ph", "f"),
        ("ks", "x"),
        ("t[sz]", "c"),
        ("ou", "u"),
        ("[yj]", "i"),
        ("i[eo]", "e"),
        (r"(.)\1+", r"\1"),
    ]
]
"""Spellings of one sound, for names that were put into Latin letters from another script."""

_MONTH_NAMES = (
    "january januar janner janvier januari enero gennaio janeiro yanvarya",
    "february februar fevrier februari febrero febbraio fevereiro fevralya",
    "march marz maerz mrz mars maart mrt marzo marco marta",
    "april avril abril aprile aprelya",
    "may mai mei maj mayo maggio maio maya",
    "june juni juin junio giugno junho iyunya",
    "july juli juillet julio luglio julho iyulya",
    "august aout augustus agosto avgusta",
    "september septembre septiembre settembre setembro sentyabrya",
    "october oktober octobre octubre ottobre outubro oktyabrya",
    "november novembre noviembre novembro noyabrya",
    "december dezember decembre diciembre dicembre dezembro dekabrya",
)
_MONTHS = {
    short: number
    for number, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for short in (name, name[:3], name[:4])
    if short not in ("out", "set", "gen", "mag", "avg", "sen", "sent", "jui")
}
_ROMAN = {name: number for number, name in enumerate("i ii iii iv v vi vii viii ix x xi xii".split(), 1)}  # noqa: SIM905
_FILLERS = {"st", "nd", "rd", "th", "er", "of", "de", "年", "月", "日", "년", "월", "일"}
_ENDING = re.compile(r"(?:st|nd|rd|th)(?![^\W_])|[日일]")
_DD, _MM, _YEAR = r"(?:0[1-9]|[12]\d|3[01])", "(?:0[1-9]|1[0-2])", r"(?:19|20)\d\d"
_D = rf"(?:{_DD}|[1-9])"
_ANY_DATE = re.compile(
    rf"(?<!\d)(?:\d{{7,}}|(?:{_DD}{_MM}|{_MM}{_DD})\d\d|\d\d{_MM}{_DD}"
    rf"|{_D}[-_./ ]{_D}[-_./ ]{_YEAR}|{_YEAR}(?:[-./]{_D}[-./]{_D}|[_ ]{_MM}[_ ]{_DD})"
    rf"|(?<![^\W_])(?:{_D}/{_D}/|{_DD}\.{_DD}\.|(?=0|...0){_DD}[-_]{_DD}[-_])\d\d)(?!\d)"
)
"""Numbers that are plainly a date or a record number, whoever's. Margins and doses, as in 5-10-15, are neither."""


class Identity(NamedTuple):
    """What a header says about its patient."""

    names: tuple[str, ...] = ()
    ids: tuple[str, ...] = ()
    dates: tuple[str, ...] = ()
    """As YYYYMMDD."""


class Scrubber:
    """Finds and removes the identifiers of some patients."""

    def __init__(self, identities: Iterable[Identity]) -> None:
        self._keys: set[str] = set()
        self._sounds: dict[bool, set[str]] = {False: set(), True: set()}
        """By whether the name is written in Latin letters."""
        self._dates: set[str | tuple[int, ...]] = set()
        for identity in identities:
            names = {part for name in identity.names for part in _name_parts(name)}
            numbers = {run for text in identity.ids for run in re.findall(r"[1-9]\d{4,}", text)}
            for part in {*names, *numbers, *map(str.strip, identity.ids)}:
                if len(key := _key(part)) > 1 and not _HARMLESS.fullmatch(part.casefold()):
                    self._keys |= {key, part.casefold()}
                    self._sounds[_is_latin(part)] |= {_sound(key)} if len(key) > 3 and part in names else set()
            self._dates.update(spelling for date in identity.dates for spelling in _date_spellings(date))

    def identifies(self, text: str) -> bool:
        """Whether the text holds a name, an ID or a date of one of the patients."""
        text = unicodedata.normalize("NFC", text)
        return any(self._identifiers(text)) or any(self._own_dates(text))

    def scrub(self, text: str) -> str:
        """The text with an "x" in place of each identifier, and of anything else that is plainly a date."""
        text, pieces, done = unicodedata.normalize("NFC", text), [], 0
        for start, stop in sorted([*self._identifiers(text), *self._own_dates(text), *_plain_dates(text)]):
            pieces += [text[done:start], "x"] if start >= done else []
            done = max(done, stop)
        return "".join(pieces) + text[done:]

    def _identifiers(self, text: str) -> Iterator[Span]:
        words = _words(text)
        for n, (start, _) in enumerate(words):
            for _, stop in words[n : n + _LONGEST // 4]:
                if self._is_identifier(text[start:stop]):
                    yield start, stop
        for run in re.finditer(rf"[^\W_]{{{_DISTINCT},}}", text):
            for start in range(*run.span()):
                for stop in range(start + _DISTINCT, min(run.end(), start + _LONGEST) + 1):
                    if len(key := _key(text[start:stop])) >= _DISTINCT and key in self._keys:
                        yield start, stop

    def _is_identifier(self, text: str) -> bool:
        if not 1 < len(text) <= _LONGEST or _HARMLESS.fullmatch(text.casefold()):
            return False
        key = _key(text)
        if text.casefold() in self._keys or (key in self._keys and (text.isalnum() or len(key) >= _DISTINCT)):
            return True
        if len(key) <= 3 or not text.isalpha():
            return False
        return any(_sound(key) in sounds for latin, sounds in self._sounds.items() if not (latin and _is_latin(text)))

    def _own_dates(self, text: str) -> Iterator[Span]:
        for span, fields in _date_fields(text):
            joined = "".join(fields)
            numbers = tuple(int(f) if f.isdigit() else _MONTHS.get(f) or _ROMAN[f] for f in fields)
            is_precise = len(fields) == 3 or any(field in _MONTHS or len(field) == 4 for field in fields)
            if (is_precise and numbers in self._dates and len(joined) > 3) or joined[:8] in self._dates:
                yield span


def _name_parts(name: str) -> Iterator[str]:
    """Each component and word of a DICOM person's name, and the whole name in either order."""
    for group in unicodedata.normalize("NFC", name).split("="):
        components = [component.strip() for component in group.split("^")]
        words = [word for word in re.split(r"[\^,\s]+", group) if word]
        if len(words) == 1 and _is_syllabic(words[0][0]):  # the family name is the first one or two characters
            yield from (words[0][1:], words[0][:2], words[0][2:], words[0][0])
        yield from (*components, "".join(words[:2]), "".join(words[1::-1]))
        for word in words:
            yield from [word] if re.search(r"\d", word) else [word, *re.split(r"[\W_]", word)]


def _ascii(text: str) -> str:
    """In lower case, and transliterated."""
    if text.isascii():
        return text.lower()
    from anyascii import anyascii

    return anyascii(text).lower()


def _key(text: str) -> str:
    """Lower-case ASCII letters and digits, without leading zeros or the e that stands for an umlaut."""
    plain = re.sub(r"[^a-z\d]|(?<=[aou])e|(?<=a)a|(?<=d)j", "", _ascii(text))
    return plain.lstrip("0") if len(plain.lstrip("0")) > 2 else plain


def _sound(key: str) -> str:
    for spellings, sound in _ROMANISATIONS:
        key = spellings.sub(sound, key)
    return key


def _is_latin(text: str) -> bool:
    return max(text) < "\u0370"


def _is_syllabic(character: str) -> bool:
    """Chinese, Japanese and Korean are written without spaces, so a name may start at any character."""
    return unicodedata.east_asian_width(character) == "W"


def _words(text: str) -> list[Span]:
    """Runs of letters or of digits. A capital may start a new word, as in JanPTV and GTVJan."""

    def breaks(n: int) -> bool:
        before, own, after = text[n - 1], text[n], text[n + 1 : n + 2]
        is_capital = own.isupper() and (before.islower() or after.islower())
        return is_capital or before.isdigit() != own.isdigit() or _is_syllabic(before) or _is_syllabic(own)

    runs = (run.span() for run in re.finditer(r"[^\W_]+", text))
    return [word for start, stop in runs for word in pairwise([start, *filter(breaks, range(start + 1, stop)), stop])]


def _date_spellings(date: str) -> Iterator[str | tuple[int, ...]]:
    """A date as runs of digits, and as the numbers of its fields, in each usual order."""
    if not re.fullmatch(r"\d{8}", date := re.sub(r"\D", "", date)[:8]):
        return
    month, day = date[4:6], date[6:]
    for year in (date[:4], date[2:4]):
        for order in ((year, month, day), (day, month, year), (month, day, year)):
            yield from ("".join(order), tuple(map(int, order)))
        yield from ((int(month), int(year)), (int(year), int(month)))
    yield from ((int(day), int(month)), (int(month), int(day)))


def _date_fields(text: str) -> Iterator[tuple[Span, list[str]]]:
    """Each run of up to three numbers and month names, the latter in lower-case ASCII."""
    words = [(start, stop) for start, stop in _words(text) if text[start:stop].casefold() not in _FILLERS]
    fields = [_ascii(text[start:stop]) for start, stop in words]
    for first in range(len(words)):
        for last in range(first, min(first + 3, len(words))):
            if not (re.fullmatch(r"\d{1,20}", fields[last]) or fields[last] in _MONTHS or fields[last] in _ROMAN):
                break
            ending = _ENDING.match(text, stop := words[last][1])
            yield (words[first][0], ending.end() if ending else stop), fields[first : last + 1]


def _plain_dates(text: str) -> Iterator[Span]:
    yield from (found.span() for found in _ANY_DATE.finditer(text))
    for (start, stop), fields in _date_fields(text):
        shape = " ".join("M" if field in _MONTHS else field for field in fields)
        day = _DD if text[start:stop].isalnum() else _D  # 3mar10 may be a margin
        if re.fullmatch(rf"{day} M \d\d|(?:{_D} M|M {_D}|M) {_YEAR}|{_YEAR} M {_D}", shape):
            yield start, stop
