"""Read one file's header into its entries in the index."""

import math
import os
import re
from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import BinaryIO

import xxhash

from ...errors import Category
from .. import pixels
from ..labels.objects import describe_labels
from ..parts import Encoding, Entry, Part, instance_key, plain_entry, signature
from ..privacy import pseudonym
from . import words
from .encoding import encoding_of
from .repeats import HeaderReader
from .tags import Extent, Tags, read_tags

_KEYWORDS = tuple(
    """
    SOPClassUID SOPInstanceUID StudyInstanceUID SeriesInstanceUID FrameOfReferenceUID PatientID Modality ImageType
    SeriesNumber AcquisitionNumber InstanceNumber AcquisitionTime AcquisitionDateTime ContrastBolusStartTime
    SeriesDescription BodyPartExamined ConvolutionKernel KVP TemporalPositionIdentifier NominalPercentageOfCardiacPhase
    ImagePositionPatient ImageOrientationPatient PixelSpacing SliceThickness SamplesPerPixel NumberOfFrames Rows Columns
    BitsAllocated BitsStored PixelRepresentation PixelPaddingValue PixelPaddingRangeLimit LossyImageCompression
    RescaleIntercept RescaleSlope RescaleType ModalityLUTSequence PatientName StudyDate ConcatenationUID
    InConcatenationNumber InConcatenationTotalNumber ConcatenationFrameOffsetNumber MultienergyCTCharacteristicsSequence
    Manufacturer SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence
    """.split()  # noqa: SIM905
)
_OWN = (
    *("SOPInstanceUID", "InstanceNumber", "AcquisitionNumber", "AcquisitionTime", "AcquisitionDateTime"),
    *("ImagePositionPatient", "RescaleSlope", "RescaleIntercept"),
)
"""Only `_frames` may read these, but for whether there is a position: they do not shape a frame's `Part`."""
_STORAGE = "1.2.840.10008.5.1.4.1.1."
_CT_CLASSES = tuple(_STORAGE + end for end in ("2", "2.1", "2.2"))
_DIRECTORY = "1.2.840.10008.1.3.10"
_MAP = re.compile(r"\b(R?CB[FV]|MTT|TTP|TMAX|MAT_(?!REMOVED)\w+|EFF_ATOMIC_NUM|ELECTRON_DENSITY|SUBTRACTION)\b")
_OTHER_UNITS = re.compile(r"MG/?ML|100UG|Z_?EFF|EDW?$|HU_MOD|PCT|OD$|ML")
_SAMPLE_BYTES = 4096
_MASK_BYTES_A_PIXEL = 0.25
_MAX_PIXELS = 2**28
_NOWHERE = (math.nan,) * 3
_MAX_FRAMES = 2**20
"""A frame's order is its file's InstanceNumber, plus its own number divided by this."""

_phase, _is_virtual, _lacks_calcium, _energy, _regions, _filter = map(
    lru_cache(256),
    (words.phase, words.is_virtual, words.lacks_calcium, words.energy, words.regions, words.sharp_filter),
)
_maker, _kernel = map(lru_cache(256), (words.maker, words.kernel_name))


class EntryReader:
    """Reads files in turn. What a run of slices has in common is worked out once."""

    def __init__(self, modality: str) -> None:
        self._modality, self._headers = modality, HeaderReader(_KEYWORDS, _OWN)
        self._parts: dict[Hashable, list[Part]] = {}

    def read(self, file: BinaryIO, folder: str) -> list[Entry]:
        """The frames in a DICOM file; one entry for an object without any, and none for a directory."""
        tags, extent, likeness = self._headers.read(file)
        key = likeness, folder, len(tags.numbers("ImagePositionPatient"))
        if extent and (parts := self._parts.get(key)):
            return list(_frames(file, tags, extent, parts))
        entries = _entries(file, tags, extent, folder, self._modality)
        if likeness and entries and entries[0][0].encoding:
            self._parts[key] = [part for part, _ in entries]
        return entries


def _entries(file: BinaryIO, tags: Tags, extent: Extent | None, folder: str, wanted: str) -> list[Entry]:
    sop_class = tags.text("SOPClassUID") or tags.text("MediaStorageSOPClassUID")
    if sop_class == _DIRECTORY:
        return []
    modality = tags.text("Modality").upper() or ("CT" if sop_class in _CT_CLASSES else "")
    series, space = tags.text("SeriesInstanceUID"), tags.text("FrameOfReferenceUID")
    if not series and not extent:
        if sop_class.startswith(_STORAGE) or not sop_class:
            raise EOFError
        return []
    series = series or f"{folder} {tags.text('SeriesNumber')}"
    study = pseudonym(tags.text("StudyInstanceUID") or space or series, tags.text("PatientID").upper())
    number = tags.number("SeriesNumber")
    part = Part(study, pseudonym(series), space and pseudonym(space), None if math.isnan(number) else int(number))
    uid = instance_key(tags.text("SOPInstanceUID"))
    if modality in ("SEG", "RTSTRUCT"):
        file.seek(0)
        return [plain_entry(describe_labels(part, modality, *read_tags(file)), uid, signature(file, 0))]
    part = part._replace(links=_links(tags, series, space, folder))
    if modality != wanted:
        named = re.sub(r"[^A-Z]", "", modality)[:8] or "not stated"
        cause = "it is a report" if modality == "SR" else f"its modality is {named}, not {wanted}"
        return [plain_entry(part._replace(objection=(cause, "modality_mismatch")), uid)]
    if not extent:
        is_image = sop_class in _CT_CLASSES or bool(tags.numbers("Rows"))
        part = part._replace(objection=None if is_image else _excluded("holds no image"))
        return [plain_entry(part, uid, damaged=is_image)]
    return list(_frames(file, tags, extent, _parts(tags, part, sop_class.startswith(_STORAGE + "7"))))


def _links(tags: Tags, series: str, space: str, folder: str) -> tuple[str, ...]:
    """The series' UID; then its number and description, within its study, its frame of reference and its folder."""
    patient, look = (
        tags.text("PatientID").upper(),
        [tags.text(k) for k in ("Modality", "SeriesNumber", "SeriesDescription")],
    )
    visit = f"{folder} {tags.text('PatientName')} {tags.text('StudyDate')}"
    homes = (tags.text("StudyInstanceUID") or visit, space or visit, visit)
    return pseudonym(series, patient), *(pseudonym(home, patient, *look) for home in homes)


def _excluded(what: str) -> tuple[str, Category]:
    return f"it {what}", "excluded_candidate"


def _parts(tags: Tags, part: Part, is_capture: bool) -> list[Part]:
    """That of each frame."""
    encoding, frames = encoding_of(tags), tags.frames()
    description, kernel = tags.text("SeriesDescription"), frames[0].text("ConvolutionKernel")
    injection = tags.seconds("ContrastBolusStartTime")
    part = part._replace(
        encoding=encoding,
        lossy=tags.text("LossyImageCompression") == "01" or encoding.syntax in pixels.LOSSY,
        injection=injection if injection > 0 else None,
        filter=_filter(kernel, description),
        regions=_regions(description, tags.text("BodyPartExamined")),
        concatenation=_concatenation(tags),
    )
    return [_describe(part, frame, description, len(frames), is_capture) for frame in frames]


def _frames(file: BinaryIO, tags: Tags, extent: Extent, parts: list[Part]) -> Iterator[Entry]:
    encoding, frames, (offset, declared) = parts[0].encoding, tags.frames(), extent
    assert encoding is not None
    size, in_place = os.fstat(file.fileno()).st_size, encoding.syntax in pixels.IN_PLACE
    offset = 0 if encoding.syntax == pixels.DEFLATED else offset
    length = pixels.native_bytes(encoding) if in_place else size - offset
    is_short = in_place and length > min(declared, size - offset)
    damaged = is_short or not 0 < encoding.rows * encoding.columns <= _MAX_PIXELS
    samples = [b""] * len(frames)
    for n in range(0 if damaged else len(frames)):
        file.seek(offset + (2 * n + 1) * length // (2 * len(frames)) // 4 * 4)
        samples[n] = file.read(min(_SAMPLE_BYTES, length // (2 * len(frames))))
    uid, signed = instance_key(tags.text("SOPInstanceUID")), signature(file, offset)
    skipped = tags.number("ConcatenationFrameOffsetNumber", 0)
    bare = not (damaged or parts[0].objection) and _is_bare(file, offset, length, encoding, samples)
    for n, frame in enumerate(frames):
        position = frame.numbers("ImagePositionPatient")
        times = map(frame.seconds, ("FrameAcquisitionDateTime", "AcquisitionTime", "AcquisitionDateTime"))
        own = (
            position if len(position) == 3 else _NOWHERE,
            frame.number("RescaleSlope"),
            frame.number("RescaleIntercept"),
            frame.number("FrameAcquisitionNumber", frame.number("AcquisitionNumber")),
            frame.number("InstanceNumber", 0 if n else math.nan) + (skipped + n) / _MAX_FRAMES,
            frame.number("InStackPositionNumber" if len(frames) > 1 else "InstanceNumber"),
            next((time for time in times if not math.isnan(time)), math.nan),
        )
        yield parts[n], (n, offset, *own, uid, xxhash.xxh3_64_intdigest(samples[n]) >> 1, signed, bare, damaged)


def _concatenation(tags: Tags) -> tuple[str, int, int] | None:
    if not (number := int(tags.number("InConcatenationNumber", 0))):
        return None
    return pseudonym(tags.text("ConcatenationUID")), number, int(tags.number("InConcatenationTotalNumber", 0))


def _describe(part: Part, frame: Tags, description: str, count: int, is_capture: bool) -> Part:
    assert part.encoding is not None
    kind = (frame.text("FrameType") or frame.text("ImageType")).upper()
    geometry = {"ImageOrientationPatient": 6, "PixelSpacing": 2, "ImagePositionPatient": 3}
    values = {keyword: frame.numbers(keyword) for keyword in geometry}
    missing = [keyword for keyword, size in geometry.items() if len(values[keyword]) != size]
    objection: tuple[str, Category] | None = None
    is_localiser = re.search("LOCALIZER|SCOUT|SURVIEW|TOPO", kind)
    is_picture = frame.number("SamplesPerPixel", 1) != 1 or "SCREEN" in kind or (missing and "DOSE" in kind)
    if is_picture or (is_capture and (missing or is_localiser)):
        objection = _excluded("is a screen capture or dose report")
    elif is_localiser:
        objection = _excluded("is a localiser")
    elif frame.text("Modality").upper() in ("", "CT") and (
        _MAP.search(kind) or _lacks_calcium(description, kind) or _OTHER_UNITS.match(frame.text("RescaleType").upper())
    ):
        objection = _excluded(f"is a {'perfusion' if 'PERFUSION' in kind else 'derived'} map, not HU")
    elif re.search(r"\b(MIP|MINIP|MIN IP|VRT|PROJECTION IMAGE)\b", kind):
        objection = _excluded("is a projection or rendering")
    elif missing or count != part.encoding.frames:
        objection = f"it has no valid {missing[0] if missing else 'position for each frame'}", "missing_metadata"
    elif part.encoding.bits not in (8, 16, 32) or frame.items("ModalityLUTSequence"):
        objection = "its pixels need a look-up table or have an unusual size", "conversion_failure"
    moment = ("TemporalPositionIdentifier", "TemporalPositionIndex", "NominalPercentageOfCardiacPhase", "KVP")
    is_virtual = _is_virtual(description, f"{kind} {frame.text('ImageType')}")
    spectral = (frame, *frame.items("MultienergyCTCharacteristicsSequence"))
    stated = [kev for tags in spectral for kev in tags.numbers("MonoenergeticEnergyEquivalent") if kev > 0]
    kev = stated[0] if stated else 0.0 if is_virtual else _energy(description, kind)
    return part._replace(
        objection=objection,
        phase="non_contrast" if is_virtual else _phase(description),
        kev=kev,
        maker=_maker(frame.text("Manufacturer")),
        kvp=frame.number("KVP", 0) or None,
        kernel=_kernel(frame.text("ConvolutionKernel")),
        orientation=tuple(values["ImageOrientationPatient"]),
        spacing=tuple(values["PixelSpacing"]),
        thickness=frame.number("SliceThickness", 0),
        original=not kind.startswith("DERIVED"),
        variant=pseudonym(
            frame.text("ConvolutionKernel"), str(kev), *(str(frame.number(keyword)) for keyword in moment)
        ),
    )


def _is_bare(file: BinaryIO, offset: int, length: int, encoding: Encoding, samples: list[bytes]) -> bool:
    """Whether the stored values are 0 and at most one other up to 255. Only a likely file is decoded to see."""
    if encoding.syntax in pixels.IN_PLACE:
        is_likely = all(len(set(sample[:512])) <= 2 for sample in samples)
    else:
        is_likely = length < _MASK_BYTES_A_PIXEL * encoding.frames * encoding.rows * encoding.columns + _SAMPLE_BYTES
    if not is_likely:
        return False
    try:
        file.seek(0)
        frames = map(pixels.open_frames(file.read(), offset, encoding), range(encoding.frames))
        return all(0 <= (top := values.max()) <= 255 and ((values == 0) | (values == top)).all() for values in frames)
    except Exception:  # reading the volume will meet the same fault, and report it
        return False
