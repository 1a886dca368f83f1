"""Tiny real models whose weights are set so that they sort voxels by HU, and a scan for them."""

import json

import livers
import numpy as np
from helpers import needs

LEVELS = {"background": -1000, "liver": 60, "tumor": -60, "portal": 180, "hepatic": 300}

EVALUATOR = '''
import torch
from monai.engines import SupervisedEvaluator
from monai.engines.utils import IterationEvents


class Prompted(SupervisedEvaluator):
    """Like VISTA3D's: a channel for each prompted class, positive where it is."""

    def _iteration(self, engine, batch):
        prompt = torch.as_tensor([batch["label_prompt"]])[0].unsqueeze(-1)
        with engine.mode(engine.network):
            scores = engine.inferer(batch["image"], engine.network)
        rows = [[0, 1, 26, 17, 25].index(value) for value in prompt.flatten().tolist()]
        pred = scores[:, rows] - scores[:, :1]
        engine.state.output = {"image": batch["image"], "pred": pred, "label_prompt": prompt[None]}
        engine.fire_event(IterationEvents.MODEL_COMPLETED)
        return engine.state.output
'''


def scan(masks):
    return np.array(list(LEVELS.values()), np.int16)[livers.as_map(masks)]


def nearest_level(levels):
    """The weights of a 1×1×1 convolution whose largest output is that of the nearest level."""
    levels = needs("torch").tensor(levels).float()
    return {"weight": 2 * levels.reshape(-1, 1, 1, 1, 1), "bias": -(levels**2)}


def write_bundle(root, is_prompted):
    """Laid out like the model zoo's VISTA3D, or else like its older bundles."""

    def step(target, keys, **options):
        return {"_target_": target, "keys": keys, **options}

    vista = "monai.apps.vista3d.transforms.Vista"
    names = ["background", "liver", "hepatic tumor", "portal vein and splenic vein", "hepatic vessel"]
    classes = dict(zip([0, 1, 26, 17, 25], names, strict=True)) | {3: "spleen", 130: "liver tumor"}
    before = [step("LoadImaged", "image", ensure_channel_first=True), step("Orientationd", "image", axcodes="SAR")]
    loader = {"_target_": "CheckpointLoader", "load_path": "$@bundle_root + '/models/model.pt'"}
    loader["load_dict"] = {"model": "@network"}
    config = {
        "bundle_root": ".",
        "output_dir": "$@bundle_root + '/eval'",
        "device": "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
        "network": "$torch.nn.Conv3d(1, 5, 1).to(@device)",
        "preprocessing": {"_target_": "Compose", "transforms": before},
        "dataset": {"_target_": "Dataset", "data": "$[@input_dict]", "transform": "@preprocessing"},
        "evaluator": {
            "_target_": "scripts.evaluator.Prompted" if is_prompted else "SupervisedEvaluator",
            "device": "@device",
            "val_data_loader": {"_target_": "DataLoader", "dataset": "@dataset"},
            "network": "@network",
            "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [24, 24, 24]},
            "postprocessing": {
                "_target_": "Compose",
                "transforms": [
                    step(f"{vista}PostTransformd", "pred") if is_prompted else step("AsDiscreted", "pred", argmax=True),
                    step("Invertd", "pred", transform="@preprocessing", orig_keys="image"),
                    step("SaveImaged", "pred", output_dir="@output_dir", resample=False),
                ],
            },
        },
    }
    files = {}
    if is_prompted:
        before.append(step(f"{vista}PreTransformd", "image"))
        config |= {"imports": ["$import scripts"], "input_dict": "${'image': 'spleen.nii.gz', 'label_prompt': [3]}"}
        config |= {"loader": loader, "initialize": ["$@loader(@evaluator)"], "run": ["$@evaluator.run()"]}
        files = {"scripts/__init__.py": "from . import evaluator\n", "scripts/evaluator.py": EVALUATOR}
    else:
        classes, config["dataset"]["data"], config["evaluator"]["val_handlers"] = dict(enumerate(names)), [], [loader]
        config["evaluating"] = ["$@evaluator.run()"]
    metadata = {"network_data_format": {"outputs": {"pred": {"channel_def": classes}}}}
    files |= {"configs/inference.json": json.dumps(config), "configs/metadata.json": json.dumps(metadata)}
    for name, text in (files | {"models/model.pt": ""}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    needs("torch").save(nearest_level(list(LEVELS.values())), root / "models/model.pt")
    return root
