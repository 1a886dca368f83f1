"""nnU-Net's own code takes our exports."""

import json
import os
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
from ctprep import jobs
from helpers import add_case, ctprep, needs, prepare, save, scan

needs("nnunetv2")

TRAIN = """
import json, sys, torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.run_training import get_trainer_from_args

folder, predictions = sys.argv[1:]
cpu = torch.device("cpu")
trainer = get_trainer_from_args("Dataset007_Test", "3d_fullres", 0, device=cpu)
trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 1, 2, 1
trainer.plot_network_architecture = lambda: None
trainer.run_training()
predictor = nnUNetPredictor(use_mirroring=False, device=cpu, perform_everything_on_device=False)
predictor.initialize_from_trained_model_folder(trainer.output_folder_base, [0])
predictor.predict_from_files_sequential(f"{folder}/imagesTs", predictions)
print(json.dumps(float(trainer.logger.get_value("train_losses", -1))))
"""


@pytest.fixture
def cohort(inline, source, out):
    for n in range(5):
        image, labels = scan(n, (90, 70, 34))
        add_case(source, f"c{n}", image, np.uint8([0, 4, 9, 30 * (n > 0)])[labels], split="Ts" if n == 4 else "Tr")
    (source / "dataset.json").write_text(json.dumps({"labels": {"4": "liver", "9": "tumor", "30": "cyst"}}))
    return prepare(source, out, task="abdomen", spacing="4x4x9")


def python(tmp_path, *args):
    folders = {f"nnUNet_{name}": str(tmp_path) for name in ("raw", "preprocessed")}
    folders |= {"nnUNet_results": str(tmp_path / "results"), "nnUNet_n_proc_DA": "0", "nnUNet_compile": "0"}
    result = subprocess.run([sys.executable, *map(str, args)], env=os.environ | folders, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-3000:]
    return result.stdout


def test_the_raw_export_is_native_hu_and_passes_the_integrity_check(cohort, source, tmp_path):
    folder = tmp_path / "Dataset007_Test"
    assert jobs.export(cohort.path, folder, "nnunet-raw", progress=False) == {}
    code = "from nnunetv2.experiment_planning.verify_dataset_integrity import verify_dataset_integrity as check"
    assert "verify_dataset_integrity Done" in python(tmp_path, "-c", f"{code}; check({str(folder)!r}, 1)")
    for path, expected in zip(("imagesTr/c1_0000", "labelsTr/c1"), scan(1, (90, 70, 34)), strict=True):
        np.testing.assert_array_equal(nib.as_closest_canonical(nib.load(folder / f"{path}.nii.gz")).dataobj, expected)
    assert json.loads((folder / "dataset.json").read_text())["labels"]["cyst"] == 3
    assert (folder / "imagesTs/c4_0000.nii.gz").exists()

    (folder / "labelsTs/dataset.json").write_bytes((folder / "dataset.json").read_bytes())
    back = jobs.restore(cohort.path, folder / "labelsTs", tmp_path / "back", progress=False).files["c4"]
    np.testing.assert_array_equal(nib.load(back).dataobj, nib.load(source / "labelsTs/c4.nii.gz").dataobj)

    add_case(source, "c2", seed=9)
    assert "its source has changed" in jobs.export(cohort.path, folder, "nnunet-raw", progress=False)["c2"]
    assert json.loads((folder / "dataset.json").read_text())["numTraining"] == len(list(folder.glob("labelsTr/*"))) == 3


def test_new_scans_under_a_recipe_keep_its_numbers(cohort, source, tmp_path):
    add_case(tmp_path / "new", "only_cyst", labels=np.uint8([0, 0, 0, 30])[scan()[1]])
    later = prepare(tmp_path / "new", tmp_path / "later", recipe=cohort.path)
    jobs.export(later.path, folder := tmp_path / "Dataset008_New", "nnunet", progress=False)
    assert json.loads((folder / "dataset.json").read_text())["labels"] == {
        "background": 0,
        "liver": 1,
        "tumor": 2,
        "cyst": 3,
    }
    assert np.unique(nib.load(folder / "gt_segmentations/only_cyst.nii.gz").dataobj).tolist() == [0, 3]
    (folder / "splits_final.json").write_text("[]")
    with pytest.raises(jobs.UsageError, match="splits_final"):
        jobs.export(later.path, folder, "nnunet", progress=False)


def test_its_loader_draws_only_around_annotated_voxels(inline, source, out, tmp_path):
    from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
    from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
    from nnunetv2.utilities.label_handling.label_handling import LabelManager

    labels = np.ones(scan()[1].shape, np.uint8)
    labels[16:20, 12:16, 7:9], labels[16:18, 12:16, 7:9] = 0, 2
    add_case(source, "sparse", labels=labels)
    (source / "dataset.json").write_text(json.dumps({"labels": {"ignore": 1, "liver": 2}}))
    jobs.export(
        prepare(source, out, spacing=1).path, folder := tmp_path / "Dataset009_Sparse", "nnunet", progress=False
    )
    named = json.loads((folder / "dataset.json").read_text())["labels"]
    assert named == {"background": 0, "liver": 1, "ignore": 2}
    dataset = nnUNetDatasetBlosc2(str(next(folder.glob("*/sparse.pkl")).parent))
    batch = next(nnUNetDataLoader(dataset, 12, (4, 4, 4), (4, 4, 4), LabelManager(named, None), 1 / 3))
    assert all((np.asarray(patch) < 2).any() for patch in batch["target"])


def test_its_trainer_runs_on_the_preprocessed_export_and_its_predictions_come_back(cohort, source, tmp_path):
    for path in list(source.glob("images*/*.nii.gz")):
        save(path.with_name(f"{path.name[:2]}_0001.nii.gz"), np.float32(nib.load(path).get_fdata() > 100))
        path.rename(path.with_name(f"{path.name[:2]}_0000.nii.gz"))
    cohort = prepare(source, tmp_path / "stacked", task="abdomen", spacing="4x4x9", channels="0,1")
    folder = tmp_path / "Dataset007_Test"
    assert ctprep("export", cohort.path, folder, "--format", "nnunet").returncode == 0
    stored = needs("blosc2").open(str(folder / "nnUNetPlans_3d_fullres/c0.b2nd"), mode="r")
    np.testing.assert_array_equal(stored[:], cohort["c0"].image[:], strict=True)
    assert stored.shape[0] == 2
    (tmp_path / "predicted").mkdir()
    assert np.isfinite(json.loads(python(tmp_path, "-c", TRAIN, folder, tmp_path / "predicted").splitlines()[-1]))

    def restored():
        files = jobs.restore(cohort.path, tmp_path / "predicted", tmp_path / "back", progress=False).files
        back = nib.load(files["c4"])
        assert back.shape == (90, 70, 34)
        return set(np.unique(back.dataobj))

    assert restored() <= {0, 4, 9, 30}
    predicted = nib.load(path := tmp_path / "predicted/c4.nii.gz")
    for number, value in enumerate([4, 9, 30], 1):  # a network this young may predict only background
        save(path, np.full(predicted.shape, number, np.uint8), predicted.affine)
        assert restored() - {0} == {value}


def test_what_nnunet_cannot_use_is_refused(cohort, source, tmp_path):
    with pytest.raises(jobs.UsageError, match="Dataset001_Name"):
        jobs.export(cohort.path, tmp_path / "x", "nnunet")
    prepare(source, tmp_path / "plain", spacing="native")
    with pytest.raises(jobs.UsageError, match="nnunet-raw"):
        jobs.export(tmp_path / "plain", tmp_path / "Dataset001_X", "nnunet")
    assert not list(tmp_path.glob("[xD]*"))
