"""Deformable registration of a full-size pair once it is loaded, verification included, beside the same cores' CPU."""

import numpy as np
import SimpleITK as sitk
from ctprep.engine.hardware import one_blas_thread

from .. import protocol, warps
from ..deformable import aligned
from ..measure import call, figure, row

TARGET_SECONDS = 0.3


def full_size_pair(case):
    """The fixed scan is a known warp of the moving one. The GPU's time includes copying both scans to it."""
    moving = sitk.ReadImage(case[0], sitk.sitkInt16)
    fixed, points, truth = warps.warped(moving, np.random.default_rng(protocol.SEED), knots_mm=100)
    volumes = protocol.as_volume(fixed), protocol.as_volume(moving)
    with one_blas_thread():
        gpu, cpu = (call(lambda device=device: aligned(*volumes, device=device)) for device in ("cuda", "cpu"))
        error = np.linalg.norm(aligned(*volumes, device="cuda").transform.to_moving(points) - truth, axis=1).mean()
    row("Deformable registration, a full-size pair", gpu, {"ctprep on the CPU": cpu}, 10)
    figure(
        "Its mean error",
        f"{error:.2f} mm; {TARGET_SECONDS} s was {'met' if gpu.seconds <= TARGET_SECONDS else 'missed'}",
    )
