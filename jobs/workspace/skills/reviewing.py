"""Skills that show a case to a person, or propose a correction for them to keep or discard."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ....engine.liver.review.files import GLTF_FILE
from ....storage.formats.scenes import SCENE_FILE
from .declaring import key, measure, skill
from .errors import BadCall, Unavailable
from .measuring import chosen_lesions
from .subjects import SavedCase

Structure = Literal["liver", "tumor", "portal", "hepatic", "vessel"]


class Overview(BaseModel):
    slice_count: int = Field(title="axial slices", ge=1)
    slice_spacing_mm: float = Field(title="slice spacing", gt=0)
    pixel_spacing_mm: list[float] = Field(title="pixel spacing")
    to_review: str = Field(title="to review")


@skill(examples={"How far apart are the slices?": {"show": ["slice_spacing_mm"]}})
def case_overview(case: SavedCase) -> Overview:
    """A case's voxel grid, and what a person should check in it."""
    case.link("Open the case")
    between, *within = (round(step, 4) for step in case.stored.spacing)
    findings = "; ".join(case.outcome.findings) or "nothing"
    return Overview(
        slice_count=case.stored.shape[0], slice_spacing_mm=between, pixel_spacing_mm=within, to_review=findings
    )


class KeySlice(BaseModel):
    slice: int = key("slice")
    score: float = Field(title="score", ge=0, le=1)
    s_mm: float = Field(title="superior position")


class KeySlices(BaseModel):
    key_slices: list[KeySlice] = Field(title="key slices")


@skill("review", examples={"Show me the best slices.": {"show": ["key_slices"]}})
def slice_selection(
    case: SavedCase, count: Annotated[int, Field(ge=1, le=3, description="How many slices.")] = 3
) -> KeySlices:
    """The axial slices that show the most, best first, with their pictures."""
    for row in (rows := case.record["key_slices"][:count]):
        case.link(f"Slice {row['slice']}", slice=row["slice"])
        case.attach(row["file"])
    return KeySlices(key_slices=[KeySlice(**row) for row in rows])


class Mesh(BaseModel):
    mask: Structure | Literal["links"] = key()
    triangles: int = Field(title="triangles", ge=0)
    volume_ml: float | None = measure("enclosed volume")


class Meshes(BaseModel):
    meshes: list[Mesh] = Field(title="meshes")


@skill("review", examples={"Open the 3D view.": {"show": ["meshes"]}})
def three_d_reconstruction(case: SavedCase) -> Meshes:
    """The 3-D scene of a case, and a mesh of each structure."""
    case.attach(SCENE_FILE, "The 3-D scene")
    for file in (GLTF_FILE, *(row["file"] for row in case.record["meshes"])):
        case.attach(file, file)
    return Meshes(meshes=[Mesh(**row) for row in case.record["meshes"]])


class Click(BaseModel):
    model_config = ConfigDict(extra="forbid")

    voxel: list[Annotated[int, Field(ge=0)]] = Field(min_length=3, max_length=3, description="Its z, y and x.")
    positive: bool = Field(True, description="Whether it lies within the structure.")


class Proposal(BaseModel):
    proposal: str = Field(title="proposed, and not saved:")
    operations: list[dict[str, Any]] = Field(title="operations", json_schema_extra={"hidden": True})


def _several(description: str) -> Any:
    return Field(max_length=50, description=description)


@skill("measured", examples={"Remove lesion 4.": {"delete_lesions": [4], "show": ["proposal"]}})
def segmentation_modification(
    case: SavedCase,
    delete_lesions: Annotated[tuple[int, ...], _several("The numbers of lesions.")] = (),
    accept_links: Annotated[tuple[int, ...], _several("The numbers of links, as vessel_links gives them.")] = (),
    reject_links: Annotated[tuple[int, ...], _several("The numbers of links.")] = (),
    clicks: Annotated[tuple[Click, ...], _several("Points from which to segment a piece.")] = (),
    structure: Annotated[Structure, Field(description="What the clicks segment.")] = "tumor",
) -> Proposal:
    """Propose an edit of the masks. Nothing changes until a person opens it, keeps it and saves."""
    steps: list[tuple[str, dict[str, Any]]] = []
    for number in dict.fromkeys(delete_lesions):
        chosen_lesions(case, number)
        steps.append((f"delete lesion {number}", {"op": "delete_lesion", "lesion": number}))
    if {*accept_links} & {*reject_links}:
        raise BadCall("A link is in both accept_links and reject_links. Leave it out of one.")
    for number in dict.fromkeys([*accept_links, *reject_links]):
        if not 0 <= number < len(case.record["links"]):
            raise Unavailable("This case has no such link.", "The skill vessel_links lists them.")
        accept = number in accept_links
        operation = {"op": "link", "link": number, "accept": accept}
        steps.append((f"{'accept' if accept else 'reject'} link {number}", operation))
    if clicks:
        shape = case.stored.shape
        if case.stored.image is None:
            raise Unavailable("This case has only masks, and clicks need a scan. Use the brush in the page.")
        if any(index >= size for click in clicks for index, size in zip(click.voxel, shape, strict=True)):
            raise Unavailable("A click lies outside the scan.", f"Its shape along z, y and x is {shape}.")
        if not any(click.positive for click in clicks):
            raise BadCall("All the clicks are negative. Add one that lies within the structure.")
        operation = {"op": "clicks", "structure": structure, "clicks": [click.model_dump() for click in clicks]}
        steps.append((f"segment {structure} from clicks", operation))
    if not steps:
        case.link("Open the editor")
        return Proposal(proposal="no edit; make one in the editor", operations=[])
    operations = [operation for _, operation in steps]
    case.link("Review the proposed edit", propose=operations)
    return Proposal(proposal=", ".join(words for words, _ in steps), operations=operations)
