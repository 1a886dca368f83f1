"""The structures that `liver` knows, and the names that people give them."""

import re
from difflib import get_close_matches
from itertools import product

VALUES = {"liver": 1, "tumor": 2, "portal": 3, "hepatic": 4, "vessel": 5}
"""Each structure's value in the main label map, where a higher value covers a lower one."""
VESSELS = ("portal", "hepatic", "vessel")
""""vessel" is for vessels that are not classed as portal or hepatic."""
IGNORED = "ignore"
LESION_LAYER = "lesions"

_TUMOURS = "tumor tumour lesion mass cancer hcc metastasis metastase met neoplasm neoplasmprimary neoplasmsecondary"
_SPELLINGS = {
    "liver": ["liver", "liverparenchyma", "wholeliver"],
    "tumor": map("".join, product(("", "liver", "hepatic"), _TUMOURS.split())),
    "portal": ["portal", "portalvein", "portalvessel", "hepaticportalvein", "portalveinandsplenicvein"],
    "hepatic": ["hepatic", "hepaticvein", "hepaticvessel", "livervein", "venoussystem"],
    "vessel": ["vessel", "livervessel", "bloodvessel", "vein"],
}
_KNOWN = {word + ending: name for name, words in _SPELLINGS.items() for word in words for ending in ("", "s")}
_FILLERS = {"mask", "label", "seg", "segmentation", "gt", "pred", "prediction"}
_SIDES = {"left", "right", "middle", "main"}
_OTHERS = re.compile("[ckz]yst|lobe|arter|duct")
_ALIKE = 0.8


def name_key(name: str) -> str:
    """A name without its letter case, its separators, and words such as "mask"."""
    return "".join(word for word in _words(name) if word not in _FILLERS)


def full_key(name: str) -> str:
    """As `name_key`, but keeping words such as "mask", so that tumor_gt and tumor_pred differ."""
    return "".join(_words(name))


def is_part(name: str) -> bool:
    """Whether a name has a number or a side, as "Tumor 2" and "left hepatic vein" do."""
    return _whole(name) != name_key(name)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _whole(name: str) -> str:
    """As `name_key`, and without any number or side."""
    return "".join(word for word in _words(name) if word not in _FILLERS | _SIDES and not word.isdigit())


def structure_of(name: str) -> str | None:
    """The structure that a name stands for, or None. A tumour or vessel may have a number or side; a liver not."""
    found = _KNOWN.get(name_key(name)) or _KNOWN.get(_whole(name))
    return None if found == "liver" and name_key(name) not in _KNOWN else found


def resembled(name: str) -> str | None:
    """The structure that an unknown name was probably meant for."""
    if _OTHERS.search(_whole(name)):
        return None
    return next((_KNOWN[match] for match in get_close_matches(_whole(name), _KNOWN, 1, _ALIKE)), None)


def mended(vessel: str) -> str:
    """The layer name of a vessel with its links."""
    return f"{vessel}_mended"
