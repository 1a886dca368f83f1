"""The fingerprint and the plans that nnU-Net would otherwise work out for itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...storage.grid import Array

DATA_FOLDER = "nnUNetPlans_3d_fullres"
_SMALLEST_MAP = 4
_MAX_STAGES = 6


def _statistics(foreground: Array) -> dict[str, float]:
    low, median, high = np.percentile(foreground, [0.5, 50, 99.5]).tolist()
    values = {name: float(getattr(foreground, name)()) for name in ("min", "max", "mean", "std")}
    return values | {"median": median, "percentile_00_5": low, "percentile_99_5": high}


def fingerprint(shapes: Sequence[tuple[int, ...]], spacing: list[float], foreground: Array) -> dict[str, Any]:
    """`foreground` has a row of sampled values for each channel."""
    return {
        "spacings": [spacing] * len(shapes),
        "shapes_after_crop": shapes,
        "foreground_intensity_properties_per_channel": {str(n): _statistics(own) for n, own in enumerate(foreground)},
        "median_relative_size_after_cropping": 1.0,
    }


def plans(dataset: str, facts: dict[str, Any], patch: list[int]) -> dict[str, Any]:
    """One 3-D configuration, at the cohort's spacing and patch size, which leaves the values as they are."""
    spacing, shape = facts["spacings"][0], np.median(facts["shapes_after_crop"], axis=0).astype(int).tolist()
    channels = len(facts["foreground_intensity_properties_per_channel"])
    configuration = {
        "data_identifier": DATA_FOLDER,
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 2,
        "batch_dice": True,
        "patch_size": patch,
        "median_image_size_in_voxels": shape,
        "spacing": spacing,
        "normalization_schemes": ["NoNormalization"] * channels,
        "use_mask_for_norm": [False] * channels,
        "architecture": _network(patch, spacing),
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


def _stages(patch: list[int], spacing: list[float]) -> tuple[list[list[int]], list[list[int]]]:
    """Each stage's kernel and stride. An axis twice as coarse as the finest is neither convolved nor halved yet."""
    size, mm, kernels, strides = np.array(patch), np.array(spacing), [], [[1] * 3]
    is_convolved = np.zeros(3, bool)
    while True:
        is_fine = mm < 2 * mm.min()
        is_convolved |= is_fine
        kernels.append(np.where(is_convolved, 3, 1).tolist())
        stride = np.where(is_fine & (size % 2 == 0) & (size >= 2 * _SMALLEST_MAP), 2, 1)
        if stride.max() == 1 or len(kernels) == _MAX_STAGES:
            return kernels, strides
        strides.append(stride.tolist())
        size, mm = size // stride, mm * stride


def _network(patch: list[int], spacing: list[float]) -> dict[str, Any]:
    """A plain U-Net that halves each side of the patch while it stays whole and at least four voxels."""
    kernels, strides = _stages(patch, spacing)
    stages = len(kernels)
    settings = {
        "n_stages": stages,
        "features_per_stage": [min(32 << n, 320) for n in range(stages)],
        "conv_op": "torch.nn.modules.conv.Conv3d",
        "kernel_sizes": kernels,
        "strides": strides,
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
