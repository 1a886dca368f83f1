import argparse
import compileall
from importlib import import_module
from pathlib import Path

from .measure import heading

SUITES = (
    "resampling",
    "cohort",
    "calibration",
    "dicom",
    "archives",
    "masks",
    "liver",
    "bridging",
    "review",
    "registration",
)
SUITES += ("deformable", "planning", "scale", "training", "scoring", "policies", "nnunet", "variety", "report")
SUITES += ("clicks", "long_scans")
SUITES += (
    "workspace",
    "questions",
)
PACKAGES = ("ctprep", "numba", "numpy", "distributed", "SimpleITK", "torch", "nnunetv2", "dcm2niix")
PACKAGES += (
    "edt",
    "connected-components-3d",
    "scikit-image",
    "itk-elastix",
    "picsl-greedy",
    "monai",
    "blosc2",
    "nibabel",
)

parser = argparse.ArgumentParser("python -m bench", description="Time ctprep beside its peers, on the CPU.")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default")
suites = parser.parse_args().suites or SUITES
if unknown := set(suites) - set(SUITES):
    parser.error(f"no suite is called {', '.join(unknown)}")
for folder in ("kernels", "storage", "engine", "jobs"):  # as installing does, and as the peers have been
    compileall.compile_dir(Path(__file__).parents[1] / folder, quiet=1)
heading(PACKAGES)
for suite in suites:
    import_module(f".{suite}", __package__).run()
