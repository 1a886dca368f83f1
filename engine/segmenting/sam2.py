"""Segment a lesion from clicks with SAM 2, which takes the slices for the frames of a video."""

import threading
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...kernels import resample
from ...kernels.backend.device import as_spacing
from ...storage.errors import UsageError
from ...storage.grid import Array, Box, corner
from .clicks import Click, Image, clicked_voxels, joined

_MARGIN_MM = 80
"""How far beyond the positive clicks the model looks, and follows a lesion."""
_WINDOW_HU = 400
_SIDE = 512
"""The side of the model's input, as in MedSAM2. It was trained at 1024, which takes several times as long."""
_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)[:, :, None, None]
"""Of the red, green and blue that the model was trained on."""


class Sam2:
    """SAM 2, as a function with the arguments and the result of `segment_clicks`. It takes a GPU if torch sees one.

    Args:
        name_or_folder: A model on the Hugging Face Hub, or a folder that holds one in the format of transformers.
    """

    def __init__(self, name_or_folder: str | Path) -> None:
        try:
            self._torch: Any = import_module("torch")
            transformers: Any = import_module("transformers")
            model, self._session = transformers.Sam2VideoModel, transformers.Sam2VideoInferenceSession
        except (ImportError, AttributeError) as error:
            raise UsageError(f"SAM 2 needs torch and transformers ({error}). Install ctprep's 'sam2' extra.") from None
        remedy = (
            "Check the network and the name, such as facebook/sam2.1-hiera-tiny, "
            "or give a folder that holds the model's config.json and model.safetensors."
        )
        try:
            config = _resized(transformers.Sam2VideoConfig.from_pretrained(name := str(name_or_folder)))
            model, report = model.from_pretrained(name, config=config, use_safetensors=True, output_loading_info=True)
        except Exception as error:  # the hub, safetensors and torch each have their own
            cause = str(error).partition("\n")[0]
            raise UsageError(f"The weights of {name_or_folder} could not be loaded ({cause}). {remedy}") from None
        if report["missing_keys"]:
            raise UsageError(f"{name_or_folder} lacks weights of SAM 2's video model. {remedy}")
        self._device = "cuda" if self._torch.cuda.is_available() else "cpu"
        self._model, self._busy = model.to(self._device).eval(), threading.Lock()

    def __call__(self, image: Image, spacing: ArrayLike, clicks: Sequence[Click]) -> tuple[Box, Array]:
        inside, outside = clicked_voxels(image.shape, clicks)
        if not len(inside):
            return joined([], inside, outside)
        margin = np.ceil(_MARGIN_MM / as_spacing(spacing)).astype(int)
        start, stop = (
            np.maximum(inside.min(axis=0) - margin, 0),
            np.minimum(inside.max(axis=0) + margin + 1, image.shape),
        )
        box = tuple(map(slice, start.tolist(), stop.tolist()))
        seen = outside[((outside >= start) & (outside < stop)).all(axis=1)]
        with self._busy, self._torch.inference_mode():
            mask = self._track(np.asarray(image[box]), inside - corner(box), seen - corner(box))
        return joined([(box, mask)], inside, outside)

    def _track(self, hu: Array, inside: Array, outside: Array) -> Array:
        """Segment the slices that have a positive click, then follow the lesion from each until it ends."""
        torch = self._torch
        session = self._session(inference_device=self._device, inference_state_device=self._device, dtype=torch.float32)
        session.processed_frames = _Frames(hu, _level(hu, inside[0]), torch)
        lesion, mask, done = session.obj_id_to_idx(0), np.zeros(hu.shape, bool), set()

        def segment(z: int, reverse: bool = False) -> bool:
            clicked = [points[points[:, 0] == z] for points in (inside, outside)]
            if len(points := np.vstack(clicked)):
                if not len(clicked[0]):  # a negative click corrects what was carried into its slice
                    self._model(session, frame_idx=z, reverse=reverse)
                places = ((points[:, 1:] + 0.5) * _SIDE / hu.shape[1:])[:, ::-1].astype(np.float32)
                labels = np.repeat(np.array([1, 0], np.int32), list(map(len, clicked)))
                prompt = {
                    "point_coords": torch.tensor(places)[None, None],
                    "point_labels": torch.tensor(labels)[None, None],
                }
                session.add_point_inputs(lesion, z, prompt)
                session.obj_with_new_inputs = [0]
            logits = self._model(session, frame_idx=z, reverse=reverse).pred_masks
            mask[z] = resample(logits[0, 0].float().cpu().numpy(), hu.shape[1:]) > 0
            done.add(z)
            return bool(mask[z].any())

        starts = np.unique(inside[:, 0]).tolist()
        for z in starts:
            segment(z)
        for step in (1, -1):
            for start in starts[::step]:
                z = start + step
                while 0 <= z < len(hu) and z not in done and segment(z, step < 0) and (mask[z] & mask[z - step]).any():
                    z += step
        return mask


def _resized(config: Any) -> Any:
    config.image_size = config.prompt_encoder_config.image_size = _SIDE
    config.vision_config.backbone_feature_sizes = [[_SIDE // stride] * 2 for stride in (4, 8, 16)]
    config.memory_attention_rope_feat_sizes = [_SIDE // 16] * 2
    return config


def _level(hu: Array, voxel: Array) -> float:
    """The middle of the window: the intensity about the first click."""
    z, y, x = voxel
    return float(np.median(np.nan_to_num(hu[z, max(y - 2, 0) : y + 3, max(x - 2, 0) : x + 3])))


class _Frames:
    """Slices as the model's input. Each is made when it is asked for, since few are."""

    def __init__(self, hu: Array, level: float, torch: Any) -> None:
        self.hu, self.level, self.torch = hu, level, torch

    def __len__(self) -> int:
        return len(self.hu)

    def __getitem__(self, z: int) -> Any:
        grey = np.clip((np.nan_to_num(self.hu[z].astype(np.float32)) - self.level) / _WINDOW_HU + 0.5, 0, 1)
        return self.torch.from_numpy((resample(grey, (_SIDE, _SIDE)) - _MEAN) / _DEVIATION)
