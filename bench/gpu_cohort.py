"""The cohort job through Dask-CUDA, beside a MONAI pipeline on the same GPU. It needs no data."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from .measure import CORES, command, figure, row

CASES = 48


def monai_script(source, out, device):
    """Threads decode and compress around the GPU, as ours do. Nothing is verified."""
    import zarr
    from monai import transforms

    keys = ("image", "label")
    pipeline = transforms.Compose(
        [
            transforms.LoadImaged(keys, ensure_channel_first=True),
            transforms.ToDeviced(keys, device),
            transforms.CropForegroundd(keys, "image", select_fn=lambda hu: hu > -500),
            transforms.Orientationd(keys, "LPS"),
            transforms.Spacingd(keys, (1.5,) * 3, mode=("bilinear", "nearest"), dtype="float32"),
            transforms.ScaleIntensityRanged("image", -200, 300, 0, 1, clip=True),
        ]
    )

    def one(path):
        result = pipeline({"image": path, "label": source / "labelsTr" / path.name})
        for key, dtype in zip(keys, ("float32", "uint8"), strict=True):
            array = result[key][0].cpu().numpy().astype(dtype)
            shards, codec = tuple(-(-n // 64) * 64 for n in array.shape), zarr.codecs.BloscCodec(cname="lz4", clevel=1)
            zarr.create_array(out / path.name / key, data=array, chunks=(64,) * 3, shards=shards, compressors=codec)

    with ThreadPoolExecutor(min(CORES, 16)) as pool:
        list(pool.map(one, sorted(source.glob("imagesTr/*"))))


def main(device="cuda", cases=CASES):
    from ctprep.jobs.demo_scans import write_full_size

    with tempfile.TemporaryDirectory() as folder:
        source, title = write_full_size(Path(folder), cases), f"{cases} cases on {device}"
        job = ("--spacing", "1.5", "--task", "abdomen", "--no-calibration", "--device")

        def ours(on):
            return command(lambda out: [sys.executable, "-m", "ctprep.jobs.cli", "prepare", source, out, *job, on], 2)

        result = ours(device)
        row(title, result, {"ctprep on the CPU": ours("cpu")})
        if find_spec("monai"):
            row(
                title,
                result,
                {"MONAI": command(lambda out: [sys.executable, "-m", __spec__.name, source, out, device], 2)},
            )
        else:
            figure(title, "MONAI is not installed")


if __name__ == "__main__":
    monai_script(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]) if sys.argv[1:] else main()
