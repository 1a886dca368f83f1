"""Read the header of a SEG or RTSTRUCT: which regions it has, what they were drawn on, and their names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from ...grid import Array
from ..headers.encoding import encoding_of
from ..headers.tags import Extent, Tags, read_start
from ..parts import NO_OUTLINE, LabelFile, Part, Region, instance_key
from ..pixels import NoDecoder, check_decoder
from ..privacy import pseudonym

_SURFACE = "1.2.840.10008.5.1.4.1.1.66.5"
_FILLED = re.compile("CLOSED|INTERPOLATED")


def describe_labels(part: Part, modality: str, tags: Tags, extent: Extent | None) -> Part:
    """Add the file's regions to its part, or the reason why it cannot be used. A short file may raise EOFError."""
    if unsupported := _unsupported(modality, tags, extent):
        return part._replace(labels=LabelFile(modality, (), ()), objection=(unsupported, "conversion_failure"))
    labels = _segmentation(part, tags) if modality == "SEG" else _structure_set(part, tags)
    if tags.is_cut_short or (modality == "SEG" and not extent):  # reading it must fail, and not leave regions out
        labels = labels._replace(regions=tuple(Region(*region[:5]) for region in labels.regions))
    if not labels.regions and (tags.is_cut_short or not tags.has("ROIContourSequence")):
        raise EOFError
    return part._replace(labels=labels)


def _unsupported(modality: str, tags: Tags, extent: Extent | None) -> str | None:
    if tags.is_cut_short:
        return None
    if modality == "RTSTRUCT":
        is_empty = tags.has("StructureSetROISequence") and not tags.items("StructureSetROISequence")
        return "it has no regions" if is_empty else None
    if tags.text("SOPClassUID") == _SURFACE or tags.has("SurfaceSequence"):
        return "it is a surface segmentation, which has meshes and no voxels"
    if extent and not tags.items("SegmentSequence"):
        return "it lists no segments"
    try:
        check_decoder(encoding_of(tags))
    except NoDecoder as error:
        return error.args[0]
    return "it is a height map, which has no voxels" if tags.text("SegmentationType") == "HEIGHTMAP" else None


def instances_in(references: Iterable[Tags]) -> tuple[int, ...]:
    return tuple(sorted({instance_key(item.text("ReferencedSOPInstanceUID")) for item in references} - {0}))


def _series_in(references: Iterable[Tags]) -> tuple[str, ...]:
    return tuple(pseudonym(uid) for item in references if (uid := item.text("SeriesInstanceUID")))


def frame_sources(tags: Tags) -> list[tuple[int, ...]]:
    """For each frame of a SEG, the images that it refers to."""
    frames = tags.items("PerFrameFunctionalGroupsSequence") or tags.items("SharedFunctionalGroupsSequence") or [tags]
    return [instances_in(frame.inside("DerivationImageSequence", "SourceImageSequence")) for frame in frames]


def frames_of(tags: Tags, frames: list[Tags]) -> dict[float, list[int]]:
    """The frames of each segment of a SEG, by its number. Every frame of a label map may hold every segment."""
    if tags.text("SegmentationType") == "LABELMAP":
        return defaultdict(lambda: list(range(len(frames))))
    owned = defaultdict(list)
    for n, frame in enumerate(frames):
        owned[frame.number("ReferencedSegmentNumber")].append(n)
    return owned


def is_placed(frame: Tags) -> bool:
    sizes = {"ImagePositionPatient": 3, "ImageOrientationPatient": 6, "PixelSpacing": 2}
    return all(len(frame.numbers(keyword)) == size for keyword, size in sizes.items())


def _segmentation(part: Part, tags: Tags) -> LabelFile:
    frames, sources, referred = tags.frames(), frame_sources(tags), tags.items("ReferencedSeriesSequence")
    owned, placed, regions = frames_of(tags, frames), list(map(is_placed, frames)), []
    for at, segment in enumerate(tags.items("SegmentSequence")):
        if number := int(segment.number("SegmentNumber", 0)):  # 0 is a label map's background
            instances = tuple(sorted({key for n in owned[number] for key in sources[n]}))
            is_lost = not all(placed[n] or sources[n] for n in owned[number])
            problem = "its frames have no position, and refer to no slice" * is_lost
            regions.append(Region(at, number, part.space, _series_in(referred), instances, problem))
    images = (image for series in referred for image in series.items("ReferencedInstanceSequence"))
    return LabelFile("SEG", tuple(regions), instances_in(images))


def filled_contours(contour_set: Tags) -> Iterator[Tags]:
    """The contours of a region that enclose something, whether drawn or interpolated by the planning system."""
    return (c for c in contour_set.items("ContourSequence") if _FILLED.match(c.text("ContourGeometricType").upper()))


def _structure_set(part: Part, tags: Tags) -> LabelFile:
    referred = {
        item.text("FrameOfReferenceUID"): item.inside("RTReferencedStudySequence", "RTReferencedSeriesSequence")
        for item in tags.items("ReferencedFrameOfReferenceSequence")
    }
    everything, usual = [series for own in referred.values() for series in own], next(iter(referred), "")
    listed = tags.items("StructureSetROISequence")
    spaces = {roi.number("ROINumber"): roi.text("ReferencedFrameOfReferenceUID") or usual for roi in listed}
    if referred.keys().isdisjoint(spaces.values()) and len(set(spaces.values())) == 1:
        spaces = {}  # an anonymiser replaced the UID in one place and not in the other
    regions = []
    for at, contour_set in enumerate(tags.items("ROIContourSequence")):
        if contour_set.items("ContourSequence"):
            number, contours = int(contour_set.number("ReferencedROINumber", 0)), list(filled_contours(contour_set))
            space = spaces.get(number, usual)
            series = _series_in(referred.get(space, []) if spaces else everything)
            instances = instances_in(image for contour in contours for image in contour.items("ContourImageSequence"))
            region = Region(at, number, pseudonym(space) if space else part.space, series, instances)
            regions.append(_measured(region, contours))
    images = (image for series in everything for image in series.items("ContourImageSequence"))
    return LabelFile("RTSTRUCT", tuple(regions), instances_in(images))


def _measured(region: Region, contours: list[Tags]) -> Region:
    """Add which way the region's contours face, or what is wrong with them."""
    if not contours:
        return region._replace(problem=NO_OUTLINE)
    outlines = []
    for contour in contours:
        values, stated = contour.numbers("ContourData"), contour.number("NumberOfContourPoints", 0)
        if len(values) % 3 or len(values) < 3 * stated:
            return region._replace(problem="one of its contours has coordinates missing")
        outlines += [np.reshape(values, (-1, 3)) - values[:3]] if values else []
    if not outlines:
        return region._replace(problem="its contours have no points")
    normal = max(map(_area, outlines), key=lambda area: area @ area)
    normal = normal / (np.linalg.norm(normal) or 1)
    width = max(np.linalg.norm(np.ptp(points, axis=0)) for points in outlines)
    warp = max(np.ptp(points @ normal) for points in outlines)
    return region._replace(facing=tuple((normal * width).tolist()), warp=float(warp))


def _area(points: Array) -> Array:
    """Twice the vector area of a polygon whose first point is the origin."""
    products = points[:-1].T @ points[1:]
    return (products - products.T)[[1, 2, 0], [2, 0, 1]]


def read_names(path: str, labels: LabelFile) -> list[str]:
    """The name of each region as the file has it, which may name the patient."""
    if labels.modality == "SEG":
        names = {
            at: _segment_name(s) for at, s in enumerate(read_start(path, ("SegmentSequence",)).items("SegmentSequence"))
        }
        return [names.get(region.at) or f"segment_{region.number}" for region in labels.regions]
    listed = read_start(path, ("StructureSetROISequence",)).items("StructureSetROISequence")
    names = {roi.number("ROINumber"): roi.text("ROIName") for roi in listed}
    return [names.get(region.number) or f"region_{region.number}" for region in labels.regions]


def _segment_name(segment: Tags) -> str:
    """A label that is only a number gives way to the coded type, unless that is the default "Tissue"."""
    label, codes = segment.text("SegmentLabel"), segment.items("SegmentedPropertyTypeCodeSequence")
    meaning = codes[0].text("CodeMeaning") if codes else ""
    is_counter = re.fullmatch(r"(segment|label)?[\W_]*\d*", label, re.IGNORECASE)
    return meaning if is_counter and meaning.casefold() not in ("", "tissue") else label
