import json
import re

import dicoms
import numpy as np
import pytest
import SimpleITK as sitk
from ctprep.jobs import UsageError, export, inspect, replay
from ctprep.storage.discovery.descriptions import Descriptions
from ctprep.storage.discovery.find import discover
from ctprep.storage.discovery.layouts import Search
from helpers import AFFINE, PLAIN, add_case, prepare, save, scan, table


def touch(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(source):
    """Each case as 'split image mask=structure ...', or its problem."""

    def line(case):
        if case.problem:
            return case.problem.cause
        (scan,) = case.scans
        masks = [mask.subject + (f"={mask.structure}" if mask.structure else "") for mask in scan.masks]
        return " ".join([case.split, scan.subject, *masks])

    return {case.name: line(case) for case in discover(source).cases}


def test_nnunet_channels_and_class_names(source):
    touch(source, "imagesTr/a_0000.nii.gz imagesTr/a_0001.nii.gz labelsTr/a.nii.gz")
    labels = {"background": 0, "kidney": 1, "both": [1, 2], "cyst": 2}
    (source / "dataset.json").write_text(json.dumps({"channel_names": {"0": "PET", "1": "CT"}, "labels": labels}))
    assert found(source) == {"a": "train imagesTr/a_0001.nii.gz labelsTr/a.nii.gz"}
    assert discover(source).classes == {1: "kidney", 2: "cyst"}


def test_totalsegmentator_splits(source):
    touch(source, "s1/ct.nii.gz s2/ct.nii.gz")
    (source / "meta.csv").write_text("\ufeffimage_id;age;split\ns1;50;test\ns2;60;val\n")
    assert [case.split for case in discover(source).cases] == ["test", "val"]


def test_accents_are_listed_even_where_the_locale_escapes_them(source):
    (source / "meta.csv").write_text("image_id;split\nJosé;test\n", "utf-8")
    name = "José".encode().decode("ascii", "surrogateescape")
    assert Descriptions([], source).split_of(source / name / "ct.nii", name) == ("test", None)


@pytest.mark.parametrize("way", ["meta.csv", "dataset.json", "a copy"])
def test_a_dicom_study_is_held_out_like_any_other_case(source, way):
    dicoms.write(source / "p1", slices := dicoms.series())
    if way == "a copy":
        dicoms.write(source / "test/p1", slices)
    else:
        (source / way).write_text("case,split\np1,test\n" if way == "meta.csv" else '{"test": ["./p1"]}')
    assert [case.split for case in discover(source).cases] == ["test"]


def test_a_pattern_without_an_ending_leaves_it_out_of_the_structure(source):
    save(source / "p1/ct.nii.gz", scan()[0])
    for name in ("liver.nii.gz", "L4.5.nii"):
        save(source / "p1" / name, np.uint8(scan()[1] == 1))
    (case,) = discover(source, search=Search(masks="{case}/{structure}")).cases
    assert {mask.structure for mask in case.scans[0].masks} == {"liver", "L4.5"}


def test_a_manifest_names_no_case_after_the_patient_of_its_dicom(source):
    dicoms.write(source / "study", dicoms.series())
    touch(source, "MRN7741_late.nii Quixote/ct.nii liver_3.nii")
    (source / "list.csv").write_text("image\nstudy\nMRN7741_late.nii\nQuixote/ct.nii\nliver_3.nii\n")
    cases = discover(source / "list.csv").cases
    assert [case.name.split("-")[0] for case in cases] == ["liver_3", "study", "unnamed", "unnamed"]
    assert not re.search("Quixote|7741", " ".join(scan.subject for case in cases for scan in case.scans))


def test_the_structures_of_volume_files_lose_the_name_of_a_dicom_patient(source):
    dicoms.write(source / "study", dicoms.series())
    for case in "ab":
        save(source / case / "ct.nii", scan()[0])
    for name in ("GTV_Quixote", "liver"):
        save(source / f"a/{name}.nii", np.uint8(scan()[1] == 1))
    drawn = sitk.GetImageFromArray(np.uint8(scan()[1] == 1).T)
    for key, value in {"Name": "PTV Alonso", "LabelValue": "1", "Layer": "0"}.items():
        drawn.SetMetaData(f"Segment0_{key}", value)
    sitk.WriteImage(drawn, source / "b/Segmentation.seg.nrrd")
    assert set(discover(source).structure_values()) == {"GTV_x", "liver", "PTV x"}


def test_an_export_keeps_its_splits(source, out, tmp_path, inline):
    save(source / "imagesTr/a.nii", scan()[0])
    save(source / "imagesTs/b.nii", scan(1)[0])
    export(prepare(source, out, **PLAIN).path, tmp_path / "exported", progress=False)
    assert [case.split for case in discover(tmp_path / "exported").cases] == ["train", "test"]


def test_a_renamed_case_shows_nothing_of_its_paths(source, out, inline):
    image, labels = scan()
    save(source / "Kowalski_17/ct.nii.gz", labels)
    save(source / "Nowakowa/ct.nii.gz", image)
    save(source / "Nowakowa/masks/Nowakowa_liver.nii.gz", np.uint8(labels == 1))
    rows = ["17,Kowalski_17/ct.nii.gz,", "c2,Nowakowa/ct.nii.gz,Nowakowa/masks", "c3,images/c3.nii,"]
    (source / "list.csv").write_text("\n".join(["case,image,label", *rows]))
    cohort = prepare(source / "list.csv", out, **PLAIN)
    assert cohort["c2"].classes == {1: "liver"}
    subjects = [outcome.reason.partition(": ")[0] for outcome in cohort.quarantined]
    assert subjects == ["the image on list.csv, line 2 (ct.nii.gz)", "images/c3.nii"]
    for file in (file for file in out.rglob("*") if file.is_file() and file.name != "sources.csv"):
        assert not re.search(b"Kowalski|Nowakowa", file.read_bytes()), file


def test_slicer_segments_go_by_their_names(source, out, inline):
    image, labels = scan()
    liver, spleen = np.isin(labels, (1, 3)), labels == 2
    drawn = {
        "a": ([liver + 2 * spleen], [("liver", 0, 1), ("spleen", 0, 2)]),
        "b": ([2 * liver + spleen, labels == 3], [("spleen", 0, 1), ("liver", 0, 2), ("cyst", 1, 1)]),
    }
    for case, (layers, segments) in drawn.items():
        save(source / case / "ct.nii.gz", image)
        mask = sitk.GetImageFromArray(np.stack([layer.T for layer in layers], -1).astype(np.uint8).squeeze())
        mask.CopyInformation(sitk.ReadImage(source / case / "ct.nii.gz"))
        for n, segment in enumerate(segments):
            for key, value in zip(("Name", "Layer", "LabelValue"), segment, strict=True):
                mask.SetMetaData(f"Segment{n}_{key}", str(value))
        sitk.WriteImage(mask, source / case / "Segmentation.seg.nrrd")
    cohort = prepare(source, out, **PLAIN | {"spacing": "native"})
    assert [case.classes for case in cohort] == [{2: "liver", 3: "spleen"}, {1: "cyst", 2: "liver", 3: "spleen"}]
    for case in cohort:
        assert [case.mask(name).sum() for name in ("liver", "spleen")] == [liver.sum(), spleen.sum()]


def test_a_lack_of_training_cases_is_explained(source, out, inline):
    add_case(source, "a")
    (source / "list.csv").write_text("case,image,split\na,imagesTr/a.nii.gz,trian\nb,imagesTr/a.nii.gz,test\n")
    with pytest.raises(UsageError, match=r"no usable training case.*'trian' is not a split"):
        prepare(source / "list.csv", out)
    assert "'trian' is not a split" in inspect(source / "list.csv", progress=False).cases[0]["reason"]


def test_a_link_loop_ends(source):
    touch(source, "a/x.nii")
    (source / "a" / "again").symlink_to(source)
    assert list(found(source)) == ["x"]


@pytest.mark.parametrize(
    "text",
    [
        "case,image,label,split\nA,d/a.nii,d/m.nii,train\nB,d/b.nii,,test\n",
        "\ufeffCohort;;;\r\n\r\nCase ID; Image Path ;MASK;Split\r\nA;d\\a.nii;d/m.nii;\r\n;;;\r\nB;d/b.nii;;Test\r\n",
        'split\timage\tid\tlabels\nTr\t"d/a.nii"\tA\td/m.nii\ntest\td/b.nii\tB\n\n',
    ],
)
def test_manifests_as_people_save_them(source, text):
    (source / "list.csv").write_text(text, newline="")
    a, b = discover(source / "list.csv").cases
    assert (a.name, a.split, a.files) == ("A", "train", [source / "d/a.nii", source / "d/m.nii"])
    assert (b.name, b.split, b.files) == ("B", "test", [source / "d/b.nii"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a.nii,b.nii\n", "no header row"),
        (b"image,lable\na.nii,b.nii\n", "line 2: 'b.nii' is under 'lable'"),
        (b"image,Image\na.nii,b.nii\n", "two columns"),
        ("image\né.nii\n".encode("latin-1"), "not UTF-8"),
        (b"image\n", "no scans"),
    ],
)
def test_unclear_manifests_are_refused(source, data, message):
    (source / "list.csv").write_bytes(data)
    with pytest.raises(UsageError, match=message):
        discover(source / "list.csv")


def test_bad_rows_and_odd_names(source, out, inline):
    add_case(source, "a")
    names = ["../up", "=1+1", "<b> é", "twice", "Twice", "x" * 300]
    rows = [f"{name},imagesTr/a.nii.gz," for name in names] + ["lost,gone.nii,", "odd,imagesTr/a.nii.gz,fold3"]
    (source / "list.csv").write_text("\n".join(["case,image,split", *rows]))
    cohort = prepare(source / "list.csv", out, **PLAIN)
    assert [case.name[:8] for case in cohort] == ["<b> é", "=1+1", "_._up", "x" * 8]
    assert {case.path.parent for case in cohort} == {out / "cases"}
    assert len(cohort.quarantined) == 4
    assert "'=1+1" in [row["case"] for row in table(out / "cases.csv")]


def test_structures_are_numbered_alike_and_overlaps_lose_nothing(source, out, inline):
    image, labels = scan()
    parts = {"liver": np.isin(labels, (1, 3)), "spleen": labels == 2, "tumor": labels == 3, "absent": labels == 9}
    for case, names in {"s1": parts, "s2": ["tumor"]}.items():
        save(source / case / "ct.nii.gz", image, np.diag([-1, -1, 1, 1]) @ AFFINE)
        for name in names:
            mask = parts[name] * np.uint8(255)
            save(source / case / "segmentations" / f"{name}.nii.gz", mask, np.diag([-1, -1, 1, 1]) @ AFFINE)
    cohort = prepare(source, out, **PLAIN | {"spacing": "native"})
    assert cohort["s1"].classes == {2: "liver", 3: "spleen", 4: "tumor"}
    assert cohort["s2"].classes == {4: "tumor"}
    np.testing.assert_array_equal(cohort["s1"].labels[:], np.array([0, 2, 3, 4])[labels].T)
    for name in ("liver", "spleen", "tumor"):
        np.testing.assert_array_equal(cohort["s1"].mask(name), parts[name].T)


@pytest.mark.parametrize("ending", ["nii.gz", "mha"])
def test_other_scans_among_the_structures_are_cases_of_their_own(source, out, inline, ending):
    image, labels = scan()
    files = {"one/images/a1": image, "one/denoised/a1": image + 1, "one/liver/a1": np.uint8(labels == 1)}
    files |= {"s2/ct": image, "s2/late": image + 1, "s2/liver": np.uint8(labels == 1)}
    for name, array in files.items():
        save(path := source / f"{name}.nii.gz", array)
        if ending == "mha":
            sitk.WriteImage(sitk.ReadImage(path), source / f"{name}.mha")
            path.unlink()
    cohort = prepare(source, out, **PLAIN)
    found = {case.name: list(case.classes.values()) for case in cohort}
    assert [case.patient for case in cohort] == ["one_denoised_a1"] * 2 + ["s2"] * 2
    assert found == {"one_images_a1": ["liver"], "one_denoised_a1": [], "s2": ["liver"], "s2_late": []}


def test_binary_files_are_structures_whatever_they_are_called(source):
    image, labels = scan()
    for name, array in {"ct": image, "GTV_PET": labels == 1, "PTV_dose": labels == 2, "mask": image > -500}.items():
        save(source / "p" / f"{name}.nii", array.astype(np.int16))
    assert found(source) == {"p": "train p/ct.nii p/GTV_PET.nii=GTV_PET p/PTV_dose.nii=PTV_dose"}


def test_a_structure_with_several_values_is_not_flattened(source, out):
    for name, array in zip(("ct", "organs"), scan(), strict=True):
        save(source / "s1" / f"{name}.nii.gz", array)
    assert "several values" in prepare(source, out, **PLAIN).quarantined[0].reason


def test_label_maps_and_named_structures_never_share_a_value(inline, source, out):
    image, labels = scan()
    add_case(source, "map")
    add_case(source, "wide", labels=labels + np.uint16(255) * (labels == 1))
    save(source / "named/ct.nii.gz", image)
    save(source / "named/aorta.nii.gz", (labels == 2).astype(np.uint8))
    cohort = prepare(source, out)
    assert (cohort["map"].classes, cohort["named"].classes) == ({1: "1", 2: "2", 3: "3"}, {256: "aorta"})
    assert "stands for aorta" in cohort.quarantined[0].reason


def test_patterns_are_kept_for_replay_and_not_lent_with_a_recipe(source, out, tmp_path, inline):
    image, labels = scan()
    for name, array in {"x/p1/one": image, "x/p1/two": image + 1, "y/rater B/p1 liver": np.uint8(labels == 1)}.items():
        save(source / f"{name}.nii.gz", array)
    cohort = prepare(source, out, images="x/{case}/one", masks="y/*/{case} {structure}.nii.gz")
    assert [(o.case, o.reason) for o in cohort.outcomes] == [("p1", "")]
    assert cohort["p1"].classes == {1: "liver"}
    assert replay(out, tmp_path / "again", progress=False).exit_code == 0
    save(tmp_path / "more/p2.nii.gz", scan(1)[0])
    assert [case.name for case in prepare(tmp_path / "more", tmp_path / "lent", recipe=out)] == ["p2"]


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ({"images": "scans/{case}"}, "--images 'scans/{case}' matches no scan"),
        ({"masks": "labelsTr/{case}_{structure}"}, "matches no mask"),
        ({"images": "imagesTr/*"}, "must hold {case}"),
        ({"masks": "{case}/{organ}"}, "must hold {case}"),
    ],
)
def test_a_useless_pattern_is_refused(source, out, patterns, message):
    add_case(source, "a")
    with pytest.raises(UsageError, match=re.escape(message)):
        prepare(source, out, **patterns)
