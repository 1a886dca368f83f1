"""Reduce descriptions to a few fixed words, such as the phase. The text itself may name a patient, and is not kept."""

import re

_WITH, _WITHOUT = "(w|with|mit|post)", "(wo|w o|without|ohne|pre)"
_BOTH = re.compile(rf"\b({_WITH} (and |und )?{_WITHOUT}|{_WITHOUT} (and |und )?{_WITH}(?! (oral|po)))\b")
"""A protocol with and without contrast, of which a series may be either part."""
_PHASES = {
    "multi": r"(\d|two|three|four|dual|tri|triple|quad|bi|multi|mehr) ?(phas\w*|ph)",
    "non_contrast": r"(non|no|pre|un|w o|wo|without|ohne|sans|sin) ?(iv )?(contrast\w*|con|enhanced|km|iv|c|ce)"
    r"|pre(?! ?(op|tace|rt|treat|surg)\w*)|native?|plain|nect|ncct|nc|w o|wo",
    "late_arterial": r"(late|spät) ?art\w*|pancreatic phase|corticomed\w*",
    "arterial": r"(?<!late )(?<!spät )(art|arteri[ae]l\w*|hap)|cta",
    "portal_venous": r"portal\w*|porto\w*|ven|veno\w*|venös\w*|veineu\w*|pvp?",
    "delayed": r"delay\w*|equilibrium|excretory|tardi\w*|(late|spät\w*)(?! ?(art|ven|port))|([3-9]|[12]\d) ?min\w*",
}
_VIRTUAL = re.compile(r"\b(vnc|vue|virtual (non|un|nat)\w*|mat removed)\b")
_NO_CALCIUM = re.compile(r"\b(vnca|(non|no) ?calcium|(calcium|ca|bone) (remov|suppr|supp|sub)\w*)\b")
_KEV = re.compile(r"(?<!\d)(\d{2,3}) ?kev(?![a-z])")
_MONOENERGETIC = re.compile(r"\b(vmi|mono|monoe|mono ?(energ|chrom)\w*)\b(?! ?phas)")
_REGIONS = {
    "chest": r"chest|thora\w*|lungs?|lunge|pulm\w*|mediast\w*|cap|ch|heart|cardiac",
    "abdomen": r"abd\w*|liver|leber|hepat\w*|pancrea\w*|kidneys?|renal|pelvi\w*|cap|ab",
    "head": r"head|brain|skull",
}
_FILTERS = {"lung": r"lung\w*|bl\d\d\w*|fc5\d", "bone": r"bone\w*|edge|sharp|knochen|fc3\d|y[a-f]|[a-z]{1,2}[5-9]\d\w?"}
_MAKERS = {
    "GE": r"ge|gems|general electric",
    **{name: rf"{name.casefold()}\w*" for name in ("Siemens", "Philips", "Canon", "Toshiba", "Hitachi", "Fujifilm")},
    **{name: name.casefold() for name in ("Neusoft", "NeuroLogica", "Samsung", "Picker", "Marconi", "Varian")},
    "United Imaging": r"uih|united imaging",
}
_KERNEL = re.compile(
    r"[A-Z]{1,2}|[A-Z]{1,2}\d\d[A-Z]?(-[A-Z])?|\d|IMR\d"
    r"|(HD |[BHS]_)?(STANDARD|STND|SOFT|LUNG|BONE|DETAIL|DTL|EDGE|CHST|CHEST|ULTRA|SHARP|BODY|ROUTINE) ?(PLUS|_[A-F])?",
    re.IGNORECASE,
)


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.casefold()))


def _found(patterns: dict[str, str], text: str) -> list[str]:
    words = _words(text)
    return [name for name, pattern in patterns.items() if re.search(rf"\b(?:{pattern})\b", words)]


def phase(description: str) -> str | None:
    """The one phase that is named. A protocol of several phases that names none, or names many, is "multi"."""
    found = _found(_PHASES, _BOTH.sub("multiphase", _words(description)))
    named = [name for name in found if name != "multi"]
    return named[0] if len(named) == 1 else "multi" if found else None


def is_virtual(description: str, image_type: str) -> bool:
    """Whether the iodine was taken out by computation, whatever phase it was scanned in."""
    return bool(_VIRTUAL.search(_words(f"{description} {image_type}")))


def lacks_calcium(description: str, image_type: str) -> bool:
    """Whether the material that was taken out is bone, and not iodine."""
    return "MAT_REMOVED" in image_type and bool(_NO_CALCIUM.search(_words(description)))


def energy(description: str, image_type: str) -> float | None:
    """The keV of a monoenergetic image, 0 if it names none, and None for a conventional image."""
    words = _words(f"{description} {image_type}")
    if found := _KEV.search(words):
        return float(found[1])
    return 0.0 if _MONOENERGETIC.search(words) else None


def regions(description: str, body_part: str) -> tuple[str, ...]:
    return tuple(_found(_REGIONS, description) or _found(_REGIONS, body_part.upper().replace("ABD", " ABD")))


def maker(manufacturer: str) -> str:
    return next(iter(_found(_MAKERS, manufacturer)), "other" if manufacturer else "")


def kernel_name(kernel: str) -> str:
    """The kernel as it is written, if that has the form of a maker's kernel name. Other text is not kept."""
    parts = [part.strip() for part in re.split(r"[\\,]", kernel)]
    return " ".join(parts) if all(map(_KERNEL.fullmatch, parts)) else "other" if kernel else ""


def sharp_filter(kernel: str, description: str) -> str | None:
    """ "lung" or "bone" for a sharp reconstruction. A description only tells which of the two it is for."""
    found = _found(_FILTERS, kernel)
    return "lung" if found and "lung" in _found(_FILTERS, description) else next(iter(found), None)
