"""Folders of nnU-Net models in the place of TotalSegmentator's own. Each sorts voxels by HU."""

import json

import torch
from bundles import LEVELS
from totalsegmentator import map_to_binary as maps
from totalsegmentator.map_tasks_config import TASK_CONFIGS, TASK_ID_WEIGHTS_CONFIGS

HU = {"liver": "liver", "portal_vein_and_splenic_vein": "portal", "liver_lesions": "tumor", "liver_vessels": "hepatic"}
WIDTHS = {"liver": 600, "portal": 60, "tumor": 60, "hepatic": 60}


class Bands(torch.nn.Module):
    def __init__(self, num_classes, **_):
        super().__init__()
        self.levels, self.widths = (torch.nn.Parameter(torch.zeros(num_classes, 1, 1, 1)) for _ in range(2))

    def forward(self, hu):
        scores = (self.widths - (hu - self.levels).abs()).clamp(-50, 50) / self.widths.clamp(min=1).sqrt()
        return torch.cat([0 * hu, scores[:, 1:]], 1)


def write_weights(root):
    """Every folder that it looks for is there, so it downloads nothing."""
    modes = TASK_CONFIGS["total"]["sub_modes"]
    for task in modes["default"]["task_id"]:
        part = maps.map_taskid_to_partname_ct[task]
        _write(root, modes["default"] | {"task_id": task}, maps.class_map_5_parts[part])
    for mode in ("fast", "fastest"):
        _write(root, modes[mode], maps.class_map["total"])
    for task in ("liver_lesions", "liver_vessels"):
        _write(root, TASK_CONFIGS[task], maps.class_map[task])
    return root


def _write(root, task, classes):
    model, trainer = task.get("model", "3d_fullres"), task["trainer"]
    folder = root / TASK_ID_WEIGHTS_CONFIGS[task["task_id"]]["foldername"] / f"{trainer}__nnUNetPlans__{model}"
    (folder / "fold_0").mkdir(parents=True)
    resampling = {f"resampling_fn_{what}": "no_resampling_hack" for what in ("data", "seg", "probabilities")}
    settings = resampling | {f"{key}_kwargs": {} for key in resampling}
    settings |= {"preprocessor_name": "DefaultPreprocessor", "patch_size": [32] * 3, "spacing": [1] * 3}
    settings |= {"normalization_schemes": ["NoNormalization"], "use_mask_for_norm": [False]}
    settings["architecture"] = {"network_class_name": "nnunets.Bands", "arch_kwargs": {}, "_kw_requires_import": []}
    plans = {"configurations": {model: settings}, "transpose_forward": [0, 1, 2], "transpose_backward": [0, 1, 2]}
    plans |= {"image_reader_writer": "NibabelIOWithReorient", "foreground_intensity_properties_per_channel": {"0": {}}}
    labels = {"background": 0} | {name: value for value, name in classes.items()}
    dataset = {"labels": labels, "channel_names": {"0": "CT"}, "file_ending": ".nii.gz"}
    (folder / "plans.json").write_text(json.dumps(plans | {"dataset_name": folder.parent.name, "plans_name": "plans"}))
    (folder / "dataset.json").write_text(json.dumps(dataset))
    network = Bands(len(labels))
    network.levels.data[:] = 10**4
    for name in HU.keys() & labels.keys():
        network.levels.data[labels[name]], network.widths.data[labels[name]] = LEVELS[HU[name]], WIDTHS[HU[name]]
    checkpoint = {
        "trainer_name": trainer,
        "init_args": {"configuration": model},
        "network_weights": network.state_dict(),
    }
    torch.save(checkpoint | {"inference_allowed_mirroring_axes": None}, folder / "fold_0" / "checkpoint_final.pth")
