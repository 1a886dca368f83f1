"""What the names of folders and volume files say about them."""

import re
from functools import cache
from pathlib import Path

from ..cases import SPLITS, Split, volume_stem

IMAGE_WORDS = {"ct", "image", "images", "imaging", "img", "scan", "scans", "volume", "volumes", "vol"}
MASK_WORDS = {"label", "labels", "mask", "masks", "seg", "segs", "segmentation", "segmentations", "gt"}
_ROLE, _SET = "|".join(IMAGE_WORDS | MASK_WORDS), "set|data|dataset|cases|split"
_SPLIT = "|".join(word for word in SPLITS if len(word) > 2)
_ROLE_FOLDER = re.compile(rf"(?:({_SPLIT})[ _-]?)?({_ROLE})[ _-]?({'|'.join(SPLITS)})?")
_SPLIT_FOLDER = re.compile(rf"(?:(?:{_SET})[ _-]?)?({_SPLIT})(?:[ _-]?(?:{_SET}))?")
_MODALITIES = {"pet", "suv", "mr", "mri", "dose", "rtdose"}
NOT_STRUCTURES = {*IMAGE_WORDS, *SPLITS, *_MODALITIES, "phase", "arterial", "venous", "delayed"}
_DERIVED = re.compile(r"(distance|instances)_\d+|.+_mended")
OVERLAP = re.compile(r"overlap_\d+")
"""With `_DERIVED`, the folders of an export that add no structure to its label maps."""


def split_of(root: Path, folder: Path) -> Split:
    """The split that the nearest folder under `root` is named after."""
    for part in reversed(folder.relative_to(root).parts):
        if split := _named_split(part) or role_of(part)[1]:
            return split
    return "train"


def _named_split(folder: str) -> Split | None:
    match = _SPLIT_FOLDER.fullmatch(folder.casefold())
    return SPLITS.get(match[1] if match else folder.casefold())


def place_of(root: Path, file: Path) -> tuple[Path, str, Split | None]:
    """A file's home, and the role and split that the folders between them give it: imagesTr/ or images/train/."""
    folder, split = file.parent, None
    if root not in (folder, folder.parent) and role_of(folder.parent.name)[0] and (split := _named_split(folder.name)):
        folder = folder.parent
    role, own = role_of(folder.name) if folder != root else ("", None)
    return folder.parent if role else folder, role, split or own


def names_modality(file: Path) -> bool:
    return not (_MODALITIES.isdisjoint(words_of(stem_of(file))) or named_as_mask(file))


def stem_of(path: Path) -> str:
    return volume_stem(path.name) or path.name


def words_of(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", text.casefold())


def key_of(stem: str) -> tuple[str, ...]:
    """What an image's name and its mask's have in common."""
    return tuple(word for word in words_of(stem) if word not in IMAGE_WORDS and word not in MASK_WORDS)


def named_as_mask(path: Path) -> bool:
    return not MASK_WORDS.isdisjoint(words_of(stem_of(path)))


@cache
def role_of(folder: str) -> tuple[str, Split | None]:
    """Whether a folder's name says that it holds images or masks, and of which split."""
    if match := _ROLE_FOLDER.fullmatch(folder.casefold()):
        return "mask" if match[2] in MASK_WORDS else "image", SPLITS.get(match[1] or match[3])
    return "", None


def without(name: str, part: str) -> str | None:
    """What is left of a name that starts or ends with the words of `part`."""
    pattern = r"[\W_]*".join(map(re.escape, words_of(part)))
    match = pattern and re.fullmatch(rf"{pattern}(?!\d)[\W_]*(.*)|(.*?)[\W_]+{pattern}", name, re.IGNORECASE)
    return (match[1] or match[2] or "") if match else None


def is_derived(file: Path) -> bool:
    return bool(_DERIVED.fullmatch(file.parent.name))


def structure_in(mask: Path, case: str) -> str:
    """What a mask's file name says that it holds; "" for a label map."""
    is_map = key_of(stem_of(mask)) in ((), key_of(case), ("combined",), ("all",))
    return "" if is_map else re.sub(rf"^{re.escape(case)}[\W_]+(?=[^\W\d_])", "", stem_of(mask), flags=re.IGNORECASE)
