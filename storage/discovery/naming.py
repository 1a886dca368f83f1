"""What the words in a file's or folder's name say: its role, its split and the case that it is named for."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from ..cases import SPLITS, Split

Role = Literal["scan", "mask", ""]

IMAGE_WORDS = {"ct", "image", "images", "imaging", "img", "imgs", "scan", "scans", "volume", "volumes", "vol"}
MASK_WORDS = {"label", "labels", "mask", "masks", "seg", "segs", "segmentation", "segmentations", "gt", "msk", "dseg"}
MASK_WORDS |= {"labelmap", "annotation", "annotations", "structures", "truth"}
_FILLERS = {"data", "rawdata", "derivatives", "dicom", "nifti", "nii", "nrrd", "anat", "desc"}
_VERSION = re.compile(
    r"((all|combined|manual|old|new|final|corrected|edited|fixed|copy|backup|v(?=\d)|rater|reader|annotator|observer"
    r"|training|train|validation|val|test|part|batch|labell?ed)\d*)*"
)
PHASE = re.compile(r"(arterial|venous|portal|delayed|late|native|(non)?contrast|phase|cta|baseline|followup|pre|post)+")
PREDICTION = re.compile(r"preds?|predict(ed|ions?(ts)?)|infer(ence|red)?|outputs?|results?")
_SPLIT_WORDS: dict[str, Split] = {**SPLITS, "tuning": "val", "holdout": "test", "heldout": "test"}
_LONG_SPLIT = "|".join(word for word in SPLITS if len(word) > 2)
_SHORT_SPLIT = re.compile(r"^(?:image|img|label|mask|seg|scan|volume)(?:s[ _-]?)?(tr|va|ts)(?![a-z])")
_WORD = re.compile(r"(?P<mask>(?i:ground[ _-]?truths?|mask_\d+label))|\d+|[^\W\d_](?:(?!(?<=[a-z])[A-Z])[^\W\d_])*")
_GLUED = re.compile(rf"({_LONG_SPLIT})?({'|'.join(IMAGE_WORDS | MASK_WORDS)}|set|data|dataset)({'|'.join(SPLITS)})?")
LAYER_FOLDER = re.compile(r"overlap_\d+")  # in an export: whole copies of structures that its label map covers
DERIVED_FOLDER = re.compile(r"(distance|instances)_\d+")  # in an export: neither scans nor masks


class Word(NamedTuple):
    text: str
    start: int
    stop: int


def composed(text: str, form: Literal["NFC", "NFD"] = "NFC") -> str:
    """Accents in one Unicode form. macOS saves the other."""
    return unicodedata.normalize(form, text)


def folders_of(root: Path, file: Path) -> tuple[str, ...]:
    return tuple(map(composed, file.parent.relative_to(root).parts))


@lru_cache(4096)
def spans_of(name: str) -> tuple[Word, ...]:
    """Numbers and lower-case words, with their places in a composed name. "imagesTr" and "testset" are two each."""
    found = []
    for match in _WORD.finditer(name):
        word = "gt" if match["mask"] else match[0].casefold()
        parts = glued.groups() if (glued := _GLUED.fullmatch(word)) else [word]
        found += [Word(part, *match.span()) for part in parts if part]
    return tuple(found)


def words_of(name: str) -> list[str]:
    return [word.text for word in spans_of(composed(name))]


def naming_words(name: str) -> list[Word]:
    """The words that name a case or a structure: all but those such as "ct", "mask" and "data"."""
    return [w for w in spans_of(name) if not any(w.text in plain for plain in (IMAGE_WORDS, MASK_WORDS, _FILLERS))]


def joined(words: Iterable[Word]) -> str:
    return "".join(word.text + "." * word.text.isdigit() for word in words)


@lru_cache(4096)
def key_of(name: str) -> str:
    """What a scan's name and its mask's have in common: "p1." for both P1_ct and p-1_seg."""
    return joined(naming_words(composed(name)))


def series_of(key: str) -> str:
    """What numbered names such as p1 and p2 have in common: the words before the first number. Empty for others."""
    return match[1] if (match := re.match(r"(\D+)\d", key)) else ""


def is_version(name: str) -> bool:
    """Whether a name tells at most which edition of the labels this is, as "seg_v2" and "rater1" do."""
    return bool(_VERSION.fullmatch(key_of(name).replace(".", "")))


def role_of(name: str) -> Role:
    return "mask" if MASK_WORDS & (words := {*words_of(name)}) else "scan" if IMAGE_WORDS & words else ""


@lru_cache(4096)
def plain_role(name: str) -> Role:
    """The role of a name that says nothing else but a split, such as "labelsTr"."""
    return role_of(name) if key_of(name) in ("", *SPLITS) else ""


def names_masks(folders: Sequence[str]) -> bool:
    """Whether the last folder, or the one above it, is named like MASKS_DICOM or LABELLED_DICOM."""
    return any(role_of(name) == "mask" or key_of(name) == "labelled" for name in folders[-2:])


def split_of(names: Sequence[str]) -> Split | None:
    """What the last of these names to state one split says. "Ts" may be initials, so it counts only as in imagesTs."""
    for name in reversed(names):
        words = [word for word in words_of(name) if len(word) > 2] + _SHORT_SPLIT.findall(name.casefold())
        if len(stated := {_SPLIT_WORDS[w]: w for w in words if w in _SPLIT_WORDS}) == 1 and "retest" not in words:
            return _SPLIT_WORDS[stated.popitem()[1]]
    return None
