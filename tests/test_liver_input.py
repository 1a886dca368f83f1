"""The same masks give the same result however they arrive, and faults are named."""

import json

import highdicom
import livers
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from ctprep import jobs
from ctprep.engine.liver import plan
from ctprep.engine.liver.kind import Liver
from ctprep.jobs import UsageError, export, replay, verify
from ctprep.storage.zarr import shards, spill
from dicoms import series, uid
from dicoms import write as write_dicom
from helpers import ctprep, prepare, save, table
from livers import AFFINE, as_map, liver, measured, phantom, write
from pydicom.sr.coding import Code

pytestmark = [pytest.mark.usefixtures("inline"), pytest.mark.filterwarnings("ignore::UserWarning")]

LABELS = "liver=1,tumor=2,portal=3,hepatic=4"
VOXEL_ML = 0.9 * 1.1 * 1.4 / 1000


def assert_is_the_phantom(record):
    summary, (large, small) = record["measurements"], record["lesions"]
    for name, mask in phantom().items():
        assert summary[f"{name}_ml"] == pytest.approx(mask.sum() * VOXEL_ML, abs=1e-4)
    assert (summary["portal_links"], summary["hepatic_links"], summary["fragments"]) == (1, 0, 1)
    assert (large["voxels"], large["hepatic_contact"], small["voxels"]) == (189, "touching", 24)
    assert small["portal_distance_mm"] == pytest.approx(5.5, abs=1e-3)


@pytest.mark.parametrize(
    "names",
    [
        "liver tumor portal hepatic",
        "Liver TUMOUR Portal-Vein HepaticVeins",
        "liver hepatic%tumor portal%vein%and%splenic%vein hepatic%vessel",
        "liver_mask liver_lesions seg.portal_vein left_hepatic_vein",
        "segmentations/liver segmentations/liver_tumor segmentations/portal segmentations/hepatic",
        "p7_liver P7-tumor_1 p7_portal p7_hepatic",
        "liver_p7 tumor_p7 portal_p7 hepatic_p7",
    ],
)
def test_spellings(source, out, names):
    write(source / "p7", dict(zip((n.replace("%", " ") for n in names.split()), phantom().values(), strict=True)))
    case, record = measured(source, out)
    assert case.name == "p7"
    assert_is_the_phantom(record)


@pytest.mark.parametrize(
    ("ours", "theirs", "shift"),
    [
        ("tumor_gt", "tumor_pred", 1),
        ("tumor_gt", "tumor_pred", 20),
        ("tumor_2023", "tumor_2024", 1),
        ("tumor", "HCC", 1),
    ],
)
def test_two_versions_of_a_mask_are_never_merged(source, out, ours, theirs, shift):
    masks = phantom()
    masks[ours] = masks.pop("tumor")
    write(source / "p", masks | {theirs: np.roll(masks[ours], shift, 0)})
    assert "two versions of the tumor" in liver(source, out).quarantined[0].reason
    assert_is_the_phantom(measured(source, out, labels=f"ignore={theirs}")[1])


def test_parts_and_copies_are_merged_with_a_note(source, out):
    masks, left = phantom(), np.arange(livers.SHAPE[0])[:, None, None] < 25
    write(source / "p", masks | {"tumor_1": masks["tumor"] & left, "tumor_2": masks["tumor"] & ~left})
    write(source / "p", {"liver_mask": masks["liver"]})
    cohort = liver(source, out)
    assert_is_the_phantom(cohort[0].records["execution"])
    assert "tumor was merged from tumor, tumor_1, tumor_2" in cohort.outcomes[0].notes


def test_cases_numbered_after_their_structures_with_windowed_scans(source, out):
    for number in ("001", "002"):
        write(source, {f"{structure}_{number}": mask for structure, mask in phantom().items()})
    save(source / "ct_001.nii.gz", livers.scan(phantom()).clip(-100, 90), AFFINE)
    cohort = liver(source, out)
    assert [(case.name, case.store.has_image) for case in cohort] == [("001", True), ("002", False)]
    assert_is_the_phantom(cohort["002"].records["execution"])


def slicer(path, array, names):
    image = sitk.ReadImage(save(path.with_name("temporary.nii"), array, AFFINE))
    path.with_name("temporary.nii").unlink()
    for n, name in enumerate(names):
        image.SetMetaData(f"Segment{n}_Name", name)
        image.SetMetaData(f"Segment{n}_LabelValue", str(n + 1))
    sitk.WriteImage(image, path)


@pytest.mark.parametrize(
    ("names", "labels"), [("liver mass portal hepatic mass", None), ("Leber Herd P H Herd", LABELS)]
)
def test_one_layer_of_slicer_segments_is_a_label_map(source, out, names, labels):
    array = as_map(phantom())
    array[19:23, 13:16, 5:7] = 2 if labels else 5
    slicer(source / "p/Segmentation.seg.nrrd", array, names.split())
    assert_is_the_phantom(measured(source, out, labels=labels)[1])


def test_a_files_name_goes_before_that_of_its_only_segment(source, out):
    write(source / "p", {name: mask for name, mask in phantom().items() if name != "tumor"})
    slicer(source / "p/tumor.nrrd", phantom()["tumor"].astype(np.uint8), ["draft"])
    assert_is_the_phantom(measured(source, out)[1])


def test_nnunet_regions_name_the_values(source, out):
    save(source / "imagesTr/a_0000.nii.gz", livers.scan(phantom()), AFFINE)
    save(source / "labelsTr/a.nii.gz", as_map(phantom()), AFFINE)
    labels = {"background": 0, "liver": [1, 2, 3, 4], "tumor": 2, "portal": 3, "hepatic": [4]}
    (source / "dataset.json").write_text(json.dumps({"channel_names": {"0": "CT"}, "labels": labels}))
    assert_is_the_phantom(measured(source, out)[1])


def test_a_tumour_away_from_the_liver_is_marked_and_not_planned_for(source, out, tmp_path):
    masks = phantom()
    masks["liver"][15:] = False
    write(source / "p", masks)
    assert "2 of 2 lesions lie outside the liver" in measured(source, out)[1]["measurements"]["review"]
    assert "no tumour touches" in jobs.plan(out, tmp_path / "plan", progress=False).quarantined[0].reason


def test_an_export_does_not_replace_corrected_masks(source, out, tmp_path):
    write(source / "p", phantom())
    for _ in range(2):
        assert export(liver(source, out).path, tmp_path / "x", progress=False) == {}
    corrected = save(tmp_path / "x/tumor/p.nii.gz", np.zeros(livers.SHAPE, np.uint8), AFFINE).read_bytes()
    with pytest.raises(UsageError, match=r"tumor/p\.nii\.gz"):
        export(out, tmp_path / "x", progress=False)
    assert (tmp_path / "x/tumor/p.nii.gz").read_bytes() == corrected


def test_cases_in_one_folder(source, out):
    for name in ("c1", "c11"):
        write(source, {f"{name}_{structure}": mask for structure, mask in phantom().items()})
    save(source / "c1.nii.gz", livers.scan(phantom()), AFFINE)
    cohort = liver(source, out)
    assert [(case.name, case.store.has_image) for case in cohort] == [("c1", True), ("c11", False)]
    assert_is_the_phantom(cohort["c11"].records["execution"])


@pytest.mark.parametrize("path", ["{structure}/{case}", "masks/{structure}/{case}_{structure}_mask"])
def test_a_folder_for_each_structure(source, out, path):
    masks = phantom() | {"spleen": phantom()["liver"]}
    for case in ("p1", "p11"):
        write(source, {path.format(case=case, structure=name): mask for name, mask in masks.items()})
    save(source / "images" / "p1.nii.gz", livers.scan(masks), AFFINE)
    cohort = liver(source, out)
    assert [o.case for o in cohort.outcomes] == ["p1", "p11"]
    assert [case.store.has_image for case in cohort] == [True, False]
    for case in cohort:
        assert_is_the_phantom(case.records["execution"])


def test_case_folders_may_be_named_like_structures(source, out):
    for name in ("hcc", "metastasis"):
        write(source / name, phantom())
    assert [o.case for o in liver(source, out, review=False).outcomes] == ["hcc", "metastasis"]


def test_an_export_measures_as_its_source_did(source, out, tmp_path):
    masks = phantom()
    masks["portal"][55:, 6:9, 5:8] = True  # out of the liver, which a label map cannot show
    write(source / "liver_1", masks)
    write(source / "b", {name: masks[name] for name in ("liver", "tumor", "portal")})
    save(source / "liver_1" / "ct.nii.gz", livers.scan(masks), AFFINE)
    liver(source, out, review=False)
    export(out, tmp_path / "nifti", progress=False)
    again = liver(tmp_path / "nifti", tmp_path / "again", review=False)
    assert [(o.case, o.reason) for o in again.outcomes] == [("b", ""), ("liver_1", "")]
    assert again["liver_1"].store.has_image
    for case in liver(source, out, review=False):
        assert again[case.name].records["execution"]["measurements"] == case.records["execution"]["measurements"]
    for name in ("lesions.csv", "bridges.csv"):
        assert table(tmp_path / "again" / name) == table(out / name) != []
    prepared = prepare(tmp_path / "nifti", tmp_path / "prepared", spacing="native")
    assert [case.name for case in prepared] == ["liver_1"]
    assert {o.reason.partition("/")[2] for o in prepared.quarantined} == {"b.nii.gz: this mask has no image"}


def test_names_of_ones_own(source, out):
    masks = phantom()
    write(source / "a", {"GTV 1" if n == "tumor" else n: m for n, m in masks.items()} | {"liver2": masks["portal"]})
    assert_is_the_phantom(measured(source, out, labels="tumor=gtv_1, ignore=liver2")[1])


@pytest.mark.parametrize("path", ["a.nii.gz", "a/labels.nii.gz", "a/liver.nii.gz", "labelsTr/a.nii.gz"])
def test_a_label_map(source, out, path):
    save(source / path, as_map(phantom()).astype(np.float64), AFFINE)
    case, record = measured(source, out, labels={"Liver": 1, "tumour": [2, 9], "portal vein": 3, "hepatic": "4"})
    assert case.name == "a"
    assert_is_the_phantom(record)


def decathlon(source):
    for folder in ("imagesTr", "imagesTs"):
        save(source / folder / f"{folder[-1]}.nii.gz", livers.scan(phantom()), AFFINE)
    save(source / "labelsTr" / "r.nii.gz", as_map(phantom()), AFFINE)
    names = ["background", "liver", "cancer", "portal vein", "hepatic vein"]
    (source / "dataset.json").write_text(json.dumps({"labels": dict(enumerate(names))}))


def test_a_decathlon_folder_names_its_own_labels(source, out):
    decathlon(source)
    assert_is_the_phantom(measured(source, out)[1])
    assert liver(source, out).notes == ["Test scans without masks were left out (1)."]


def test_a_prepared_cohort_keeps_overlapping_structures_whole(source, tmp_path, out):
    masks = phantom()
    masks["vessel"] = np.zeros_like(masks["liver"])
    masks["vessel"][31, 22, :] = True
    write(source / "a", masks)
    save(source / "a" / "ct.nii.gz", livers.scan(masks), AFFINE)
    prepare(source, tmp_path / "prepared", spacing="native", intensity="hu")
    export(tmp_path / "prepared", tmp_path / "nifti", progress=False)
    for name in ("prepared", "nifti"):
        record = measured(tmp_path / name, out / name)[1]
        assert_is_the_phantom(record)
        assert record["lesions"][0]["vessel_contact"] == "contact"


def test_masks_in_any_axis_order_or_cropped(source, out):
    masks = phantom()
    write(source / "a", masks)
    turned = nib.Nifti1Image(masks["portal"].astype(np.uint8), AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]])
    nib.save(turned, source / "a" / "portal.nii.gz")
    nib.save(
        nib.Nifti1Image(masks["tumor"].astype(np.uint8), AFFINE).slicer[9:55, 4:, 3:], source / "a" / "tumor.nii.gz"
    )
    assert_is_the_phantom(measured(source, out)[1])


def dicom_masks(depth=12):
    masks = np.zeros((depth, 20, 26, 3), np.uint8)
    masks[1:9, 3:15, 2:20, 0] = masks[4:7, 5:9, 15:19, 1] = masks[2:8, 6, 4, 2] = 1
    return masks


def write_with_seg(folder, gaps):
    slices, code = series(gaps), Code("85756007", "SCT", "Tissue")
    names = enumerate(("Liver", "Mass", "Portal vein"), 1)
    described = [highdicom.seg.SegmentDescription(n, name, code, code, "MANUAL") for n, name in names]
    for d in slices:
        d.ReferringPhysicianName = ""
    seg = highdicom.seg.Segmentation(slices, dicom_masks(), "BINARY", described, uid(), 300, uid(), 1, *"abcd")
    write_dicom(folder, [*slices, seg])


@pytest.mark.parametrize("gaps", [(2.5,) * 11, (2.5, 2.5, 2.5, 2.5, 5, 2.5, 2.5, 2.5, 2.5, 2.5, 2.5)])
def test_dicom_with_seg(source, out, gaps):
    write_with_seg(source, gaps)
    case, record = measured(source, out)
    (lesion,) = record["lesions"]
    assert lesion["volume_ml"] == pytest.approx(16 * 1.25 * 0.75 * sum(gaps[3:6]) / 1000)
    assert lesion["portal_distance_mm"] == pytest.approx(11 * 0.75)
    assert case.store.has_image


def test_a_spilled_case_has_the_same_bytes(source, tmp_path, monkeypatch):
    masks = {name: np.pad(mask, ((0, 0), (0, 0), (30, 20))) for name, mask in phantom().items()}
    image = np.pad(livers.scan(phantom()), ((0, 0), (0, 0), (30, 20)), constant_values=-1000)
    write(source / "bare", masks)
    write(source / "sagittal", {"labels": as_map(masks)}, AFFINE[[2, 0, 1, 3]])
    save(source / "sagittal" / "ct.nii.gz", image, AFFINE[[2, 0, 1, 3]])
    write_with_seg(source / "uneven", (2.5,) * 4 + (5,) + (2.5,) * 6)
    monkeypatch.setattr(shards, "SHARD_VOXELS", 20_000)
    held = liver(source, tmp_path / "held", labels=LABELS)
    monkeypatch.setattr(spill, "SLAB_VOXELS", 7_000)
    monkeypatch.setattr(Liver, "peak", lambda *_: (4 * 10**8, True))
    spilled = liver(source, tmp_path / "spilled", labels=LABELS)
    assert [o.reason for o in (*held.outcomes, *spilled.outcomes)] == [""] * 6
    assert_is_the_phantom(spilled["sagittal"].records["execution"])
    for first, second in zip(held, spilled, strict=True):
        for key in ("measurements", "lesions", "links", "key_slices"):
            assert first.records["execution"][key] == second.records["execution"][key]
        assert [f.read_bytes() for f in first.store.files] == [f.read_bytes() for f in second.store.files]


def test_a_spilled_case_needs_room_only_for_its_masks(source, out, monkeypatch):
    monkeypatch.setattr(plan, "SLAB_VOXELS", 10_000)
    masks = {name: np.pad(mask, ((0, 0), (0, 0), (0, 1500))) for name, mask in phantom().items()}
    write(source / "small", masks)
    write(source / "large", masks | {"liver": np.ones_like(masks["liver"])})
    cohort = liver(source, out, memory_limit=315 * 10**6, review=False)
    assert_is_the_phantom(cohort["small"].records["execution"])
    assert [(o.case, "the limit is 315 MB" in o.reason) for o in cohort.quarantined] == [("large", True)]


def test_masks_beside_dicom_join_it_and_its_folder_stays_private(source, out):
    write_dicom(source / "Roethlisberger_Jane" / "ct", series())
    ras = [[-0.75, 0, 0, 9], [0, -1.25, 0, 12], [0, 0, 2.5, -14], [0, 0, 0, 1]]
    write(
        source / "Roethlisberger_Jane", dict(zip(("liver_mask", "tumor", "portal"), dicom_masks().T, strict=True)), ras
    )
    case, record = measured(source, out)
    assert case.store.has_image
    assert record["lesions"][0]["portal_distance_mm"] == pytest.approx(11 * 0.75)
    for file in (file for file in out.rglob("*") if file.is_file() and file.name != "sources.csv"):
        assert b"Roethlisberger" not in file.read_bytes(), file
        assert "Roethlisberger" not in file.name


def test_other_organs_are_left_out_unread(source, out):
    write(source / "a", phantom())
    (source / "a" / "kidney_tumor.nii.gz").write_text("not a volume")
    case, record = measured(source, out)
    assert_is_the_phantom(record)
    assert case.records["run"]["notes"] == ["left out, as no known structure: 'kidney_tumor'"]


def test_each_fault_is_named_and_stops_no_other_case(source, out):
    masks, moved = phantom(), AFFINE + np.eye(4, k=3) * 7.3
    for name in ("good", "moved", "moved_from_ct", "classes", "soft", "typo", "cut", "two_scans"):
        write(source / name, masks)
    for name in ("moved", "moved_from_ct"):
        write(source / name, {"tumor": masks["tumor"]}, moved)
    for path in ("moved_from_ct/ct", "two_scans/ct", "two_scans/image", "bare/ct", "foreign/ct"):
        save(source / f"{path}.nii.gz", livers.scan(masks), AFFINE)
    write(source / "classes", {"portal": as_map(masks)})
    save(source / "soft" / "tumor.nii.gz", masks["tumor"] * np.float32(0.6), AFFINE)
    (source / "typo" / "tumor.nii.gz").rename(source / "typo" / "tumuor.nii.gz")
    (source / "cut" / "portal.nii.gz").write_bytes((source / "cut" / "portal.nii.gz").read_bytes()[:150])
    write(source / "foreign", {"spleen": masks["liver"]})
    write(source / "unnamed", {"labels": as_map(masks)})
    before = {file: file.read_bytes() for file in source.rglob("*.gz")}
    cohort = liver(source, out)
    expected = {
        "bare": "bare/ct.nii.gz: it has no masks",
        "classes": "classes/portal.nii.gz: it is named as one structure but holds several values (1, 2, 3, 4)",
        "cut": "cut/portal.nii.gz: ",
        "foreign": "no structure that liver measures, only 'spleen'",
        "moved": "moved/tumor.nii.gz: it is off the grid of moved/liver.nii.gz",
        "moved_from_ct": "moved_from_ct/tumor.nii.gz: the mask does not lie on its image",
        "soft": "soft/tumor.nii.gz: it holds the value 0.6",
        **dict.fromkeys(("two_scans_ct", "two_scans_hepatic", "two_scans_image"), "could be"),
        **dict.fromkeys(("two_scans_liver", "two_scans_portal", "two_scans_tumor"), "could belong to 2 scans"),
        "typo": "'tumuor' is no known structure, but looks like tumor",
        "unnamed": "unnamed/labels.nii.gz: nothing says which structures its values are (1, 2, 3, 4)",
    }
    assert ([case.name for case in cohort], cohort.exit_code) == (["good"], 3)
    assert [o.case for o in cohort.quarantined] == list(expected)
    for outcome in cohort.quarantined:
        assert expected[outcome.case] in outcome.reason
        assert outcome.remedy
    assert {row["case"] for row in table(out / "lesions.csv")} == {"good"}
    assert before == {file: file.read_bytes() for file in source.rglob("*.gz")}


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("spleen=1", "'spleen' is not a structure"),
        ("liver", "not a name and a value"),
        ("liver=0", "not a label value"),
        ("liver=1.5", "not a label value"),
        ("liver=", "not a label value"),
        ("liver=1,tumor=1", "to both liver and tumor"),
    ],
)
def test_bad_labels(source, out, labels, message):
    with pytest.raises(UsageError, match=message):
        liver(source, out, labels=labels)
    assert not out.exists()


def test_results_are_not_their_own_input(source, out):
    write(source / "a", phantom())
    liver(source, out)
    with pytest.raises(UsageError, match="would replace"):
        liver(out, out)


def test_a_rerun_keeps_finished_cases_in_the_tables(source, out):
    write(source / "a", phantom())
    write(source / "gone", phantom())
    liver(source, out)
    write(source / "=b", phantom())
    for file in (source / "gone").iterdir():
        file.unlink()
    assert [o.resumed for o in liver(source, out).outcomes] == [False, True]
    assert [row["case"] for row in table(out / "lesions.csv")] == ["'=b", "'=b", "a", "a"]
    audit = [
        (row["vessel"], row["accepted"], row["reason"]) for row in table(out / "bridges.csv") if row["case"] == "a"
    ]
    assert audit == [("portal", "True", ""), ("hepatic", "False", "it would cross a structure to avoid")]
    assert not any(o.resumed for o in liver(source, out, min_lesion_voxels=1, bridging=False, overwrite=True).outcomes)
    assert (len(table(out / "lesions.csv")), table(out / "bridges.csv")) == (6, [])


def test_stored_and_exported_masks_lie_on_the_source(source, out, tmp_path):
    masks = phantom()
    write(source / "a", masks)
    write(source / "b", masks)
    save(source / "b" / "CT.nii", livers.scan(masks), AFFINE)
    case = liver(source, out)["a"]
    assert (case.mask("liver").sum(), case.mask(1).sum()) == (masks["liver"].sum(),) * 2
    assert case.classes == {1: "liver", 2: "tumor", 3: "portal", 4: "hepatic"}
    assert export(out, tmp_path / "nifti", progress=False) == {}

    def exported(folder):
        image = nib.load(tmp_path / "nifti" / folder / "b.nii.gz")
        turn = nib.orientations.ornt_transform(*map(nib.io_orientation, (image.affine, AFFINE)))
        np.testing.assert_allclose(image.as_reoriented(turn).affine, AFFINE, atol=1e-4)
        return np.asanyarray(image.as_reoriented(turn).dataobj)

    mended = masks["portal"].copy()
    mended[20:23] = mended[19]
    expected = {**masks, "portal_mended": mended, "labels": as_map(masks), "images": livers.scan(masks)}
    for folder, array in expected.items():
        np.testing.assert_array_equal(exported(folder), array, folder)
    assert np.bincount(exported("lesions").ravel())[1:].tolist() == [189, 24]
    assert not (tmp_path / "nifti" / "images" / "a.nii.gz").exists()


def test_the_command_on_workers(source, out):
    for name in "ab":
        save(source / f"{name}.nii.gz", as_map(phantom()), AFFINE)
    result = ctprep("liver", source, out, "--labels", LABELS, "--workers", 2, "--device", "cpu")
    assert result.returncode == 0, result.stderr
    assert "4 in 2 cases" in result.stdout
    assert len(table(out / "lesions.csv")) == 4


def test_results_can_be_verified_and_replayed(source, out, tmp_path):
    save(source / "a.nii.gz", as_map(phantom()), AFFINE)
    liver(source, out, labels=LABELS, min_lesion_voxels=1)
    assert not verify(out, progress=False)
    assert replay(out, tmp_path / "again", progress=False).exit_code == 0
    for name in ("lesions.csv", "bridges.csv"):
        assert table(tmp_path / "again" / name) == table(out / name) != []
