"""What an earlier release stored still opens whole.

Each archive in `released/` holds a run of `prepare` on `helpers.scan()`. Never remake one; add one for a new format.
"""

import tarfile
from pathlib import Path

import numpy as np
import pytest
from ctprep import jobs
from helpers import assert_true_to, scan


@pytest.mark.parametrize("archive", sorted(Path(__file__).with_name("released").glob("*.tar.gz")), ids=lambda p: p.name)
def test_it_opens_verifies_exports_and_restores(archive, out, tmp_path):
    with tarfile.open(archive) as file:
        file.extractall(out, filter="data")
    (case,) = jobs.open_cohort(out)
    assert_true_to(out, "c", scan()[0])
    np.testing.assert_array_equal(case.distance(1)[:] < 0, case.mask(1))
    assert (jobs.verify(out), jobs.export(out, tmp_path / "nifti")) == ({}, {})
    assert case.records["verification"]["picture"] in jobs.report(out).read_text()
    assert not jobs.restore(out, tmp_path / "nifti/labels", tmp_path / "back").problems
