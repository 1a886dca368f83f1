"""Greedy's affine and deformable registration of two files, as its manual recommends: `FIXED MOVING OUT`.

OUT gets the matrix, the warp, the moved scan, and the seconds that all this took after the imports.
"""

import sys
import time
from pathlib import Path

from picsl_greedy import Greedy3D

from .measure import CORES

fixed, moving, out = sys.argv[1:]
Path(out).mkdir()
greedy, start, common = Greedy3D(), time.perf_counter(), f"-threads {CORES} -V 0"
match = f"{common} -i {fixed} {moving} -m NCC 2x2x2"
greedy.execute(f"{match} -a -dof 12 -ia-image-centers -n 100x50x0 -o {out}/affine.mat")
greedy.execute(f"{match} -it {out}/affine.mat -n 100x50x10 -o {out}/warp.nii")
greedy.execute(f"{common} -rf {fixed} -rm {moving} {out}/moved.nii -r {out}/warp.nii {out}/affine.mat")
Path(out, "seconds").write_text(str(time.perf_counter() - start))
