"""nnU-Net's own fingerprint and preprocessing, with a process on each core, at the spacing that it is given."""

import json
import os
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    source, out, spacing = Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3])
    raw, cores = out / "raw" / "Dataset001_Bench", len(os.sched_getaffinity(0))
    (raw / "imagesTr").mkdir(parents=True)
    (raw / "labelsTr").symlink_to(source / "labelsTr")
    for image in (images := sorted(source.glob("imagesTr/*"))):
        (raw / "imagesTr" / image.name.replace(".nii", "_0000.nii")).symlink_to(image)
    labels = {"background": 0} | {f"class_{n}": n for n in range(1, 8)}
    facts = {"channel_names": {"0": "CT"}, "labels": labels, "numTraining": len(images), "file_ending": ".nii.gz"}
    (raw / "dataset.json").write_text(json.dumps(facts))
    os.environ.update({f"nnUNet_{name}": str(out / name) for name in ("raw", "preprocessed", "results")})

    from nnunetv2.experiment_planning import plan_and_preprocess_api as api

    api.extract_fingerprints([1], num_processes=cores, verbose=False)
    start = time.perf_counter()
    api.plan_experiments([1], overwrite_target_spacing=(spacing,) * 3)
    (out / "planning_seconds").write_text(str(time.perf_counter() - start))
    api.preprocess([1], configurations=["3d_fullres"], num_processes=[cores])
