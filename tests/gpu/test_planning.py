"""Planning on a GPU gives the figures that it gives on the CPU."""

import pytest
from ctprep import jobs
from livers import liver, phantom, write


def test_a_plan_has_the_figures_of_the_cpu(inline, source, tmp_path):
    write(source / "a", phantom())
    liver(source, tmp_path / "measured", review=False)
    ours, theirs = (
        jobs.plan(tmp_path / "measured", tmp_path / device, device=device, progress=False).outcomes[0]
        for device in ("cuda", "cpu")
    )
    assert (ours.reason, ours.columns["admissible"]) == ("", theirs.columns["admissible"])
    for key in ("margin_mm", "resected_ml", "functional_remnant_ml"):
        assert ours.columns[key] == pytest.approx(theirs.columns[key], rel=0.01)
