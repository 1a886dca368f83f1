"""Key slices, meshes and scenes, judged by trimesh, Pillow, zarr-python and Chromium."""

import io
import warnings

import livers
import numpy as np
import pytest
import zarr
from ctprep import jobs
from ctprep.engine.liver.review import files, key_slices, meshes, pictures
from ctprep.engine.volumes.meshes import mesh_of
from ctprep.storage.formats.meshes import Mesh, Surface
from ctprep.storage.formats.scenes import Legend, Line, to_scene
from ctprep.storage.grid import Grid
from helpers import SHARED, needs, needs_shared, save
from PIL import Image
from scipy import ndimage, stats
from scipy.spatial.transform import Rotation

pytestmark = pytest.mark.usefixtures("inline")


def with_scan(folder, masks):
    livers.write(folder, masks)
    save(folder / "ct.nii.gz", livers.scan(masks), livers.AFFINE)


def centre_of(png, colour, tolerance=0):
    """The mean row and column of a colour, as shares of the picture; None if it is absent."""
    pixels = np.asarray(png.convert("RGB"), int)
    found = np.argwhere(np.abs(pixels - colour).max(axis=2) <= tolerance)
    return found.mean(axis=0) / pixels.shape[:2] if len(found) else None


@pytest.mark.parametrize("seed", range(4))
def test_meshes_lie_where_the_source_has_its_voxels(source, out, seed):
    trimesh, rng, affine = needs("trimesh"), np.random.default_rng(seed), np.eye(4)
    affine[:3, :3] = Rotation.random(random_state=seed).as_matrix() * rng.uniform(0.6, 3, 3) * [(-1) ** seed, 1, 1]
    affine[:3, 3] = rng.uniform(-900, 900, 3)
    field = ndimage.gaussian_filter(rng.normal(size=(40, 36, 30)), 3)
    masks = {"liver": field > 0, "tumor": field > np.quantile(field, 0.98)}
    livers.write(source / "c", masks, affine)
    store = livers.measured(source, out)[0].store
    scene = trimesh.load(store.attachment("meshes.glb"))
    for name, mask in masks.items():
        mesh = trimesh.load(store.attachment(f"{name}.stl"))
        left, posterior, superior = centre = (affine @ [*ndimage.center_of_mass(mask), 1])[:3] * [-1, -1, 1]
        assert mesh.is_watertight
        assert mesh.volume == pytest.approx(mask.sum() * abs(np.linalg.det(affine)), rel=0.025)
        np.testing.assert_allclose(mesh.center_mass, centre, atol=0.4)
        placed = scene.geometry[name].copy().apply_transform(scene.graph[name][0])
        np.testing.assert_allclose(1000 * placed.center_mass, [left, superior, -posterior], atol=0.4)


def test_an_organ_too_thin_for_coarse_cells_keeps_its_volume():
    mask = np.zeros((30, 30, 30), bool)
    mask[3:27, 3:27, 14] = mask[20, 20, 3] = True
    grid = Grid.of(mask.shape, np.eye(3) / 2, np.zeros(3))
    assert mesh_of(mask, grid, 1.5).volume_ml == pytest.approx(mask.sum() * grid.voxel_ml, rel=0.025)


@needs_shared
def test_real_masks_keep_their_volumes(out):
    case, record = livers.measured(SHARED / "masks/msd_liver_vessel/022", out)
    for name in ("liver", "vessel"):
        volume_ml = needs("trimesh").load(case.store.attachment(f"{name}.stl")).volume / 1000
        assert volume_ml == pytest.approx(record["measurements"][f"{name}_ml"], rel=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_scores_follow_the_formula(seed):
    rng = np.random.default_rng(seed)
    masks = {name: rng.random((30, 9, 8)) < rng.random((30, 1, 1)) ** 4 / 3 for name in ("liver", "tumor", "portal")}
    for mask in masks.values():
        mask[:3] = False
    image, union = rng.normal(40, 300 * rng.random((30, 1, 1)), (30, 20, 10)), np.any(list(masks.values()), axis=0)
    first, last = np.flatnonzero(union.any(axis=(1, 2)))[[0, -1]]
    expected = np.zeros(30)
    for n in (n for n in range(30) if union[n].any()):
        liver, lesion, vessel = (int(mask[n].any()) for mask in masks.values())
        entropy = stats.entropy(np.histogram(image[n].clip(-160, 240), 64, (-160, 240))[0], base=2)
        expected[n] = (liver + lesion + vessel) / 24 + min(union[n].sum() / 40, 1) / 4 + 0.2 * lesion + entropy / 40
        expected[n] += 0.15 * (1 - abs(2 * n - first - last) / (last - first)) + 0.1 * vessel * (1 + lesion)
    np.testing.assert_allclose(key_slices.scores(masks, masks["tumor"].any(axis=(1, 2)), image, 200), expected)


def test_the_best_slices_are_five_apart_where_possible():
    assert key_slices.best(np.array([3, 9, 8, 7, 6, 5, 4, 1, 1, 1, 1, 2, 0])) == [1, 6, 11]
    assert key_slices.best(np.array([0, 7, 9, 8, 0, 0, 0, 1])) == [2, 3, 7]
    assert key_slices.best(np.array([0, 1, 0])) == [1]


def test_the_report_leads_to_slices_and_a_scene_that_are_the_right_way_round(source, out, visit):
    masks = {name: np.zeros(livers.SHAPE, bool) for name in ("liver", "tumor")}
    masks["liver"][2:58, 2:34, 2:20] = True
    masks["tumor"][6:14, 24:31, 14:18] = True  # right, anterior and superior
    with_scan(source / (name := "<b>50% #1?"), masks)
    case, record = livers.measured(source, out)
    assert 14 <= record["key_slices"][0]["slice"] < 18
    png = Image.open(case.store.attachment("slice_1.png"))
    png = png.crop((0, 0, png.width, png.height - pictures.LEGEND_HEIGHT))
    np.testing.assert_allclose(centre_of(png, meshes.COLOURS["tumor"]), [8.5 / 36, 10 / 60], atol=0.005)
    assert png.height / png.width == pytest.approx(36 * 1.1 / (60 * 0.9), abs=0.005)
    assert np.median(np.asarray(png.convert("L"))[150:250, 200:400]) == pytest.approx(255 * 220 / 400, abs=3)

    page = visit(out / "report.html")
    page.locator("#list a").click()
    page.wait_for_function("() => [...document.querySelectorAll('dialog img')].filter(i => i.naturalWidth).length == 5")
    assert page.locator("dialog td").all_inner_texts()[:3] == ["1", "0.31", "9.12"]
    swatch = page.locator("dialog .key span", has_text="tumor").locator(".swatch")
    assert swatch.get_attribute("style") == "background: rgb({},{},{})".format(*meshes.COLOURS["tumor"])
    page.goto(page.get_by_text("3-D scene").locator("..").evaluate("link => link.href"))

    def tumour():
        page.wait_for_selector("body[aria-busy=false]")
        return centre_of(Image.open(io.BytesIO(page.locator("main").screenshot())), (210, 180, 45), 25)

    assert (tumour() < 0.45).all()
    assert page.locator("h1").inner_text() == name
    page.get_by_text("Posterior").click()
    assert tumour()[1] > 0.55
    page.get_by_label("tumor").uncheck()
    assert tumour() is None


def test_each_lesions_row_leads_to_its_widest_slice_with_its_diameter_drawn(source, out, visit):
    x, y, z = np.indices((200, 180, 30))
    masks = {"liver": (z > 0) & (z < 29), "tumor": ((x - 40) / 20) ** 2 + ((y - 140) / 8) ** 2 + (z - 5) ** 2 / 9 <= 1}
    masks["tumor"] |= ((x - 150) / 4) ** 2 + ((y - 60) / 10) ** 2 + (z - 24) ** 2 / 4 <= 1
    livers.write(source / "c", masks)
    save(source / "c/ct.nii.gz", np.where(masks["liver"], 100 - 80 * masks["tumor"], -1000).astype("i2"), livers.AFFINE)
    case, record = livers.measured(source, out)
    pixels_in_a_mm = 512 / 110
    for row, (level, tall, wide) in zip(record["lesions"], [(5, 17.6, 36), (24, 22, 7.2)], strict=True):
        pixels = np.asarray(Image.open(case.store.attachment(row["picture"])).convert("RGB"))[: -pictures.LEGEND_HEIGHT]
        drawn = np.ptp(np.argwhere((pixels == pictures.AXES_COLOUR).all(axis=2)), axis=0) / pixels_in_a_mm
        assert (row["widest_slice"], *drawn) == pytest.approx((level, tall, wide), abs=0.5)

    page = visit(out / "report.html")
    page.locator("#lesions tbody tr").nth(1).click()
    page.wait_for_selector("dialog .pane img[alt='lesion_2.png']")
    page.locator("dialog tbody tr").first.click()
    page.wait_for_function("() => document.querySelector(`.pane img[alt='lesion_1.png']`).naturalWidth")


def test_a_scene_colours_values_draws_lines_and_keeps_text_as_text(tmp_path, visit):
    square = Mesh(np.array([[0, 0, 0], [90, 0, 0], [90, 0, 90], [0, 0, 90.0]]), np.array([[0, 1, 2], [0, 2, 3]]))
    cut, text = Surface("</script><i>", square, values=square.vertices[:, 0]), "<img src=x onerror=alert(1)>"
    path = Line("path", np.array([[9, 0, 81], [81, 0, 81], [np.nan] * 3, [9, 0, 72], [81, 0, 72]]), (0, 255, 0))
    (tmp_path / "scene.html").write_bytes(to_scene([cut], [path], Legend(text, 20, 70), [(text, (0, 0, 0))], text))
    page = visit(tmp_path / "scene.html")
    page.wait_for_selector("body[aria-busy=false]")
    png = Image.open(io.BytesIO(page.locator("main").screenshot()))
    assert centre_of(png, (190, 42, 35), 12)[1] < 0.35 < 0.65 < centre_of(png, (61, 103, 159), 12)[1]
    assert centre_of(png, (0, 255, 0), 70)[0] < 0.35
    assert page.locator("label").all_inner_texts() == [cut.name, "path", "numbers"]
    assert page.locator("#caption").inner_text() == text
    with pytest.raises(ValueError, match="need a legend"):
        to_scene([cut])


def test_the_files_belong_to_the_case(source, out, tmp_path):
    with_scan(source / "c", livers.phantom())
    case, record = livers.measured(source, out)
    assert [row["mask"] for row in record["meshes"]] == ["liver", "tumor", "portal", "hepatic", "links"]
    with warnings.catch_warnings(action="error"):
        assert "labels/liver/0" in dict(zarr.open_group(case.path, mode="r").members(None))
    assert jobs.replay(out, tmp_path / "again", progress=False).outcomes[0].columns["replay"] == "identical"
    case.store.attachment("tumor.stl").unlink()
    assert list(jobs.verify(out, progress=False)) == ["c"]
    assert livers.measured(source, out)[0].store.attachment("tumor.stl").exists()
    assert livers.measured(source, out, review=False, overwrite=True)[0].store.attachments == []


def test_speckle_is_measured_but_not_meshed(monkeypatch, source, out):
    monkeypatch.setattr("ctprep.engine.liver.plan.MOST_FACES", 10_000)
    livers.write(source / "c", livers.phantom() | {"portal": np.random.default_rng(0).random(livers.SHAPE) < 0.3})
    cohort = livers.liver(source, out)
    assert "portal is too rough to be meshed" in cohort.outcomes[0].notes
    assert {"portal.stl", "liver.stl"} & {*cohort[0].store.attachments} == {"liver.stl"}


FAULTS = {
    "leaves its mask's boundary": (meshes, "mesh_of", lambda f: lambda *a: Mesh(f(*a).vertices + 6, f(*a).faces)),
    "has another volume": (meshes, "mesh_of", lambda f: lambda *a: Mesh(f(*a).vertices, f(*a).faces[:, ::-1])),
    "has no mesh": (files, "surfaces_of", lambda f: lambda *a: f(*a)[:-1]),
    "do not reach their ends": (files, "draw", lambda f: lambda *a: f(*a[:2], *(axes[[0] * 4] for axes in a[2:]))),
    "is off its mask": (pictures, "outline", lambda f: lambda mask, pixels: f(mask, pixels)[::-1]),
    "does not show its slice": (pictures, "windowed", lambda f: lambda hu, levels: f(hu + 100, levels)),
}


@pytest.mark.parametrize("finding", FAULTS)
def test_the_verifier_catches(monkeypatch, source, out, finding):
    module, name, spoil = FAULTS[finding]
    monkeypatch.setattr(module, name, spoil(getattr(module, name)))
    with_scan(source / "c", livers.phantom())
    assert finding in livers.liver(source, out).outcomes[0].reason
    assert not list(out.glob("cases/*"))
