"""Skills that give a case's volumes, diameters and distances, from the records that were verified with it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from ....engine.liver.measurements import USUAL
from ....engine.liver.structures import VESSELS
from .declaring import by_column, key, measure, skill
from .errors import Unavailable
from .subjects import SavedCase

MOST_LINKS = 12

LesionChoice = Annotated[
    Annotated[int, Field(ge=1)] | Literal["largest", "smallest"] | None,
    Field(description="A lesion's number, counted from the largest by volume. By default, every lesion."),
]
Vessel = Literal["portal", "hepatic", "vessel"]
VesselChoice = Annotated[Vessel | None, Field(description="By default, every vessel that has a mask.")]


def chosen_lesions(case: SavedCase, lesion: int | str | None) -> list[dict[str, Any]]:
    rows = case.record["lesions"]
    if lesion is None:
        return rows
    number = {"largest": 1, "smallest": len(rows)}.get(str(lesion), lesion)
    if not (found := [row for row in rows if row["lesion"] == number]):
        raise Unavailable("This case has no such lesion.", f"It has {len(rows)}, numbered from the largest.")
    return found


def _show_lesions(case: SavedCase, rows: list[dict[str, Any]]) -> None:
    for row in rows[:MOST_LINKS]:
        case.link(f"Lesion {row['lesion']}", lesion=row["lesion"], slice=row["widest_slice"])
        case.attach(row.get("picture", ""))


def _chosen_vessels(case: SavedCase, vessel: str | None) -> list[Any]:
    present = [name for name in VESSELS if f"{name}_ml" in case.record["measurements"]]
    if vessel and vessel not in present:
        raise Unavailable("This case has no mask of that vessel.", f"Choose from {', '.join(present)}.")
    return [vessel] if vessel else present


class Lesion(BaseModel):
    lesion: int = key("lesion")
    diameter_mm: float | None = measure("greatest diameter", USUAL["diameter_mm"], ge=0)
    axial_diameter_mm: float | None = measure("longest axial diameter", ge=0)
    short_axis_mm: float | None = measure("short axis", ge=0)
    volume_ml: float | None = measure("volume", USUAL["volume_ml"])
    mean_hu: float | None = measure("mean attenuation")
    sd_hu: float | None = measure("standard deviation of attenuation", ge=0)
    widest_slice: int = Field(title="widest slice", ge=0)


class Distance(BaseModel):
    lesion: int = key("lesion")
    vessel: Vessel = key()
    distance_mm: float | None = measure("distance", ge=0)
    contact: Literal["contact", "touching", "apart"] | None = Field(title="relation")


def _distances(case: SavedCase, lesion: int | str | None, vessel: str | None, mended: bool) -> list[Distance]:
    """Nearest first. Contact is judged on the original masks."""
    rows = []
    for row in chosen_lesions(case, lesion):
        for name in _chosen_vessels(case, vessel):
            if (column := f"{name}{'_mended' * mended}_distance_mm") not in row:
                raise Unavailable("This case's vessels were not mended. Run 'ctprep liver' without --no-bridging.")
            rows.append(Distance(**row, vessel=name, distance_mm=row[column], contact=row[f"{name}_contact"]))
    return sorted(rows, key=lambda row: (row.distance_mm is None, row.distance_mm or 0))


class Analysis(BaseModel):
    liver_ml: float | None = measure("liver volume", USUAL["liver"])
    tumor_ml: float | None = measure("total tumour volume")
    lesion_count: int | None = measure("lesions", ge=0)
    fragment_count: int | None = measure("tumour fragments", ge=0)
    vessels_ml: float | None = measure("volume of the vessel masks")
    lesions: list[Lesion] = Field(title="lesions")
    distances: list[Distance] = Field(title="distances to vessels")


@skill(
    "measured",
    examples={
        "How big is the liver?": {"show": ["liver_ml"]},
        "How many tumours has this case got?": {"show": ["lesion_count"]},
        "How many specks were left out?": {"show": ["fragment_count"]},
        "Give the total tumour volume and the liver volume.": {"show": ["tumor_ml", "liver_ml"]},
    },
)
def liver_analysis(case: SavedCase) -> Analysis:
    """The whole report on a case: the volumes of liver, tumour and vessels, and every lesion."""
    found, lesions = case.record["measurements"], case.record["lesions"]
    vessels = [found[f"{name}_ml"] for name in _chosen_vessels(case, None)]
    case.link("Open the case")
    _show_lesions(case, lesions)
    return Analysis(
        liver_ml=found.get("liver_ml"),
        tumor_ml=found.get("tumor_ml"),
        lesion_count=found.get("lesions"),
        fragment_count=found.get("fragments"),
        vessels_ml=round(sum(vessels), 6) if vessels else None,
        lesions=[Lesion(**row) for row in lesions],
        distances=_distances(case, None, None, False),
    )


class Lesions(BaseModel):
    lesions: list[Lesion] = by_column("lesions")


@skill(
    "tumor",
    examples={
        "How large is lesion 3?": {"lesion": 3, "show": ["diameter_mm"]},
        "What is the volume of the biggest tumour?": {"lesion": "largest", "show": ["volume_ml"]},
        "RECIST diameter of the second lesion": {"lesion": 2, "show": ["axial_diameter_mm"]},
        "How many HU has the smallest lesion?": {"lesion": "smallest", "show": ["mean_hu"]},
        "Find the slice where lesion 1 is biggest.": {"lesion": 1, "show": ["widest_slice"]},
        "I need every lesion's volume and short axis.": {"show": ["volume_ml", "short_axis_mm"]},
    },
)
def tumor_diameter(case: SavedCase, lesion: LesionChoice = None) -> Lesions:
    """The diameters, volume, slice and attenuation in Hounsfield units of one lesion, or of each."""
    _show_lesions(case, rows := chosen_lesions(case, lesion))
    return Lesions(lesions=[Lesion(**row) for row in rows])


class Distances(BaseModel):
    distances: list[Distance] = by_column("distances to vessels")


@skill(
    "tumor",
    "vessels",
    examples={
        "How close is lesion 2 to the portal vein?": {"lesion": 2, "vessel": "portal", "show": ["distance_mm"]},
        "Does a tumour touch a vessel?": {"show": ["contact"]},
    },
)
def tumor_vessel_distance(
    case: SavedCase,
    lesion: LesionChoice = None,
    vessel: VesselChoice = None,
    mended: Annotated[bool, Field(description="Measure to the vessels with their links.")] = False,
) -> Distances:
    """How far lesions are from vessels, nearest first, and whether they touch."""
    rows = _distances(case, lesion, vessel, mended)
    _show_lesions(case, [case.record["lesions"][number - 1] for number in dict.fromkeys(row.lesion for row in rows)])
    return Distances(distances=rows)


class VesselVolume(BaseModel):
    vessel: Vessel = key()
    volume_ml: float | None = measure("volume")
    in_liver_ml: float | None = measure("volume within the liver", USUAL["vessel"])
    mended_ml: float | None = measure("volume after mending")
    pieces: int = Field(title="pieces", ge=0)
    links: int | None = measure("links made", ge=0)


class VesselVolumes(BaseModel):
    vessels: list[VesselVolume] = by_column("vessels")


@skill(
    "vessels",
    examples={
        "What is the volume of the vessels?": {"show": ["volume_ml"]},
        "How broken up are the vessels?": {"show": ["pieces"]},
        "How many gaps in the hepatic vein were bridged?": {"vessel": "hepatic", "show": ["links"]},
    },
)
def vessel_volume(case: SavedCase, vessel: VesselChoice = None) -> VesselVolumes:
    """Each vessel mask's volume, its number of pieces, and the links that mend its gaps."""
    found, rows = case.record["measurements"], []
    for name in _chosen_vessels(case, vessel):
        cells = {field: found.get(f"{name}_{field}") for field in ("in_liver_ml", "mended_ml", "pieces", "links")}
        rows.append(VesselVolume(vessel=name, volume_ml=found[f"{name}_ml"], **cells))
    case.link("Open the case")
    return VesselVolumes(vessels=rows)


class VesselLink(BaseModel):
    link: int = key("link")
    vessel: Vessel = key()
    accepted: bool = Field(title="accepted")
    gap_mm: float | None = measure("gap")
    reason: str = Field(title="reason")


class VesselLinks(BaseModel):
    candidates: list[VesselLink] = Field(title="links considered")


@skill("vessels")
def vessel_links(case: SavedCase) -> VesselLinks:
    """List the links that were considered for gaps in vessels, accepted ones first."""
    case.link("Open the case")
    rows = [VesselLink(link=number, **row) for number, row in enumerate(case.record["links"])]
    return VesselLinks(candidates=sorted(rows, key=lambda row: not row.accepted))


class ClassVolume(BaseModel):
    name: str = key()
    volume_ml: float | None = measure("volume")
    source_ml: float | None = measure("volume in the source")


class ClassVolumes(BaseModel):
    classes: list[ClassVolume] = by_column("classes")


@skill("prepared", examples={"How big is the liver?": {"name": "liver", "show": ["volume_ml"]}})
def class_volumes(
    case: SavedCase, name: Annotated[str | None, Field(description="A class. By default, every one.")] = None
) -> ClassVolumes:
    """The volume of one labelled class, or of each."""
    entries = [entry for layer in case.record["labels"].values() for entry in layer]
    chosen = [entry for entry in entries if name is None or entry["name"].casefold() == name.casefold()]
    if name is not None and not chosen:
        raise Unavailable("This case has no such class.", f"It has {', '.join(e['name'] for e in entries) or 'none'}.")
    case.link("Open the case")
    rows = (ClassVolume(name=e["name"], volume_ml=e["ml_after"], source_ml=e.get("ml_before")) for e in chosen)
    return ClassVolumes(classes=list(rows))
