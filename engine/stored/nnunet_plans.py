"""The fingerprint and the plans that nnU-Net would otherwise work out for itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...storage.grid import Array

DATA_FOLDER = "nnUNetPlans_3d_fullres"
_SMALLEST_MAP = 4
_MAX_STAGES = 6


def fingerprint(shapes: Sequence[tuple[int, ...]], spacing: list[float], foreground: Array) -> dict[str, Any]:
    low, median, high = np.percentile(foreground, [0.5, 50, 99.5]).tolist()
    values = {name: float(getattr(foreground, name)()) for name in ("min", "max", "mean", "std")}
    values |= {"median": median, "percentile_00_5": low, "percentile_99_5": high}
    return {
        "spacings": [spacing] * len(shapes),
        "shapes_after_crop": shapes,
        "foreground_intensity_properties_per_channel": {"0": values},
        "median_relative_size_after_cropping": 1.0,
    }


def plans(dataset: str, facts: dict[str, Any], patch: list[int]) -> dict[str, Any]:
    """One 3-D configuration, at the cohort's spacing and patch size, which leaves the values as they are."""
    spacing, shape = facts["spacings"][0], np.median(facts["shapes_after_crop"], axis=0).astype(int).tolist()
    configuration = {
        "data_identifier": DATA_FOLDER,
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 2,
        "batch_dice": True,
        "patch_size": patch,
        "median_image_size_in_voxels": shape,
        "spacing": spacing,
        "normalization_schemes": ["NoNormalization"],
        "use_mask_for_norm": [False],
        "architecture": _network(patch[0]),
    }
    for what, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        settings = {"is_seg": what == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration[f"resampling_fn_{what}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{what}_kwargs"] = settings
    return {
        "dataset_name": dataset,
        "plans_name": "nnUNetPlans",
        "original_median_spacing_after_transp": spacing,
        "original_median_shape_after_transp": shape,
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "configurations": {"3d_fullres": configuration},
        "experiment_planner_used": "ctprep",
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": facts["foreground_intensity_properties_per_channel"],
    }


def _network(side: int) -> dict[str, Any]:
    """A plain U-Net that halves a cubic patch while its side stays whole and at least four voxels."""
    stages = max(n for n in range(1, _MAX_STAGES + 1) if side % 2 ** (n - 1) == 0 and side >> (n - 1) >= _SMALLEST_MAP)
    settings = {
        "n_stages": stages,
        "features_per_stage": [min(32 << n, 320) for n in range(stages)],
        "conv_op": "torch.nn.modules.conv.Conv3d",
        "kernel_sizes": [[3] * 3] * stages,
        "strides": [[1] * 3] + [[2] * 3] * (stages - 1),
        "n_conv_per_stage": [2] * stages,
        "n_conv_per_stage_decoder": [2] * (stages - 1),
        "conv_bias": True,
        "norm_op": "torch.nn.modules.instancenorm.InstanceNorm3d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    return {
        "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "arch_kwargs": settings,
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }
