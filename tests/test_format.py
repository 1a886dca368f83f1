"""The parts of format 2, as ctprep, zarr-python and the OME-Zarr validator read them."""

import numpy as np
import pytest
import zarr
from ctprep import jobs
from ctprep.storage.errors import UsageError
from ctprep.storage.files import digest_file
from ctprep.storage.grid import Grid, placed
from ctprep.storage.zarr import shards
from ctprep.storage.zarr.store import MAIN_LAYER, Channel, Store
from ctprep.storage.zarr.versions import EditHistory
from livers import as_map, liver, phantom, write
from ome_zarr_models.v05 import Image
from references import noise
from scipy.spatial.transform import Rotation

pytestmark = [pytest.mark.usefixtures("inline"), pytest.mark.filterwarnings("error::zarr.errors.ZarrUserWarning")]

TURN = Rotation.from_euler("zx", [12, 7], degrees=True).as_matrix()
GRID = Grid.of((70, 21, 66), TURN @ np.eye(3)[::-1] * [2.5, 0.8, 0.7], (10, -20, 300))
CHANNELS = [Channel("portal_venous", "zscore", [[-100, -2], [200, 2]]), Channel("arterial")]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_VOXELS", 50_000)
    return Store(tmp_path / "c.ome.zarr")


def valid(path):
    """The group, once it has passed the validator and zarr-python has walked all of it."""
    group = zarr.open_group(path, mode="r")
    Image.from_zarr(group)
    assert group.members(max_depth=None)
    return group


def write_channels(store):
    image = noise((2, *GRID.shape), dtype="float32")
    for layout, channel in zip(store.declare_channels(GRID, np.float32, CHANNELS), image, strict=True):
        shards.write_shards(store.array_path(), layout, channel)
    return image


def test_a_case_without_a_scan_has_no_image_and_its_files_are_no_array(source, out, tmp_path):
    write(source / "a", masks := phantom())
    (case,) = liver(source, out)
    group = valid(case.path)
    assert (case.image, case.store.channels, case.shape) == (None, [], masks["liver"].shape[::-1])
    assert sorted(group.keys()) == ["labels", "records", "review"]
    assert sorted(group["review"].keys()) == case.store.attachments and "scene.html" in case.store.attachments
    assert not list(group["review"].arrays())
    (dataset,) = group.attrs["ome"]["multiscales"][0]["datasets"]
    np.testing.assert_array_equal(group[dataset["path"]][:], as_map(masks).T[:, ::-1])
    (again,) = liver(out, tmp_path / "again", review=False)
    assert again.image is None and (again.mask("tumor") == case.mask("tumor")).all()
    (outcome,) = jobs.register(case.path, case.path, tmp_path / "aligned", progress=False, device="cpu").outcomes
    assert "only masks, and no scan" in outcome.reason


def test_channels(store):
    image = write_channels(store)
    store.write_layer(MAIN_LAYER, GRID, (image[0] > 0).astype(np.uint8), {1: "bright"}, {})
    group = valid(store.path)
    np.testing.assert_array_equal(group["0"][:], image, strict=True)
    assert (store.channels, store.grid(), store.grid(MAIN_LAYER)) == (CHANNELS, GRID, GRID)
    assert group.attrs["ctprep"]["knots"] == CHANNELS[0].knots
    np.testing.assert_array_equal(store.read(channel=1).array, image[1])
    box = (slice(20, 50), slice(3, 9), slice(30, 66))
    np.testing.assert_array_equal(shards.Shards(store.array_path(), 1)[box], image[1][box])
    with pytest.raises(IndexError, match="no channel 2"):
        store.read(channel=2)


@pytest.mark.parametrize("has_image", [True, False])
def test_coarser_levels_cover_the_same_field_of_view(store, has_image):
    arrays = {None: write_channels(store)} if has_image else store.declare_no_image(GRID) or {}
    arrays[MAIN_LAYER] = noise(GRID.shape, dtype="uint8")
    store.write_layer(MAIN_LAYER, GRID, arrays[MAIN_LAYER], {}, digests := {})
    for step in (2, 4):
        for layer, array in arrays.items():
            store.write_level(layer, array[..., ::step, ::step, ::step], digests)
    assert digests == {file: digest_file(file) for file in digests}
    group = valid(store.path)
    assert store.levels() == store.levels(MAIN_LAYER) == 3
    shown = group[group.attrs["ome"]["multiscales"][0]["datasets"][2]["path"]]
    np.testing.assert_array_equal(shown[:], next(iter(arrays.values()))[..., ::4, ::4, ::4])
    coarse = store.read(MAIN_LAYER, level=2)
    np.testing.assert_array_equal(coarse.array, arrays[MAIN_LAYER][::4, ::4, ::4])
    np.testing.assert_allclose(coarse.grid.corners(), GRID.corners(), atol=1e-9)
    np.testing.assert_allclose(store.ome_transforms(level=2), [coarse.grid.spacing, coarse.grid.origin[::-1]])
    for wrong in (arrays[MAIN_LAYER], coarse.array.astype(np.uint16), coarse.array[None]):
        with pytest.raises(ValueError, match="not a coarser level"):
            store.write_level(MAIN_LAYER, wrong, {})


def test_a_displacement_field_has_its_own_grid(store):
    write_channels(store)
    assert store.read_displacement() is None
    grid = Grid.of((9, 4, 7), GRID.steps * 8, GRID.origin - 3)
    store.write_displacement(field := noise((3, *grid.shape), dtype="float32"), grid, {})
    found, its_grid = store.read_displacement()
    assert (its_grid, store.grid(), store.derived) == (grid, GRID, [])
    np.testing.assert_array_equal(found, field, strict=True)
    valid(store.path)
    np.testing.assert_array_equal(valid(store.path / "transform/displacement")["0"][:], field)
    with pytest.raises(ValueError, match="has the shape"):
        store.write_displacement(np.moveaxis(field, 0, -1), grid, {})


def test_placed_equals_padding_and_cropping():
    rng, shape = np.random.default_rng(0), (7, 8, 9)
    for _ in range(100):
        box, window = (tuple(map(slice, c.min(0), c.max(0) + 1)) for c in rng.integers(shape, size=(2, 2, 3)))
        full = np.zeros(shape, int)
        full[box] = rng.integers(1, 9, full[box].shape)
        np.testing.assert_array_equal(placed(full[box], box, window), full[window], strict=True)


def save(history, after, layer, mask):
    with history.saving(after, "base", note=layer) as draft:
        draft.masks.declare_no_image(GRID)
        draft.masks.write_layer(layer, GRID, mask, {}, {})


def test_every_version_of_an_edit_is_kept(out):
    history, masks = EditHistory(out, "c"), [np.full(GRID.shape, n, np.uint8) for n in range(11)]
    assert (history.versions, history.latest("tumor")) == ([], None)
    for n, mask in enumerate(masks):
        save(history, n, "liver" if n == 1 else "tumor", mask)
    with history.saving(11, "other base") as draft:
        (draft.path / "surface.csv").write_text("heights")
    assert [version.number for version in history.versions] == list(range(1, 13))
    assert [history.latest(name).number for name in ("liver", "tumor", "surface.csv")] == [2, 11, 12]
    third = history.versions[2]
    assert (third.record.base, third.record.note, third.masks.grid()) == ("base", "tumor", GRID)
    np.testing.assert_array_equal(valid(third.masks.path)["labels/tumor/0"][:], masks[2])
    (history.versions[-1].path / "surface.csv").write_text("changed")
    assert [version.is_intact() for version in history.versions] == [True] * 11 + [False]


def test_two_editors_cannot_overwrite_each_other_and_a_failed_save_leaves_nothing(out):
    history, ones = EditHistory(out, "c"), np.ones(GRID.shape, np.uint8)
    with pytest.raises(UsageError, match="have changed since"), history.saving(0, "base"):
        save(history, 0, "tumor", ones)  # the other editor is quicker
    for after in (0, 2):
        with pytest.raises(UsageError, match="have changed since"):
            save(history, after, "tumor", 2 * ones)
    with pytest.raises(KeyboardInterrupt), history.saving(1, "base"):
        raise KeyboardInterrupt
    assert [path.name for path in history.folder.iterdir()] == ["1"]
    np.testing.assert_array_equal(history.latest("tumor").masks.read("tumor").array, ones)
