"""Faults are put into the executor's result. The verifier must find each, and nothing may be stored."""

import numpy as np
import pytest
from ctprep.engine.liver import execute
from helpers import save
from livers import AFFINE, liver, phantom, scan, write

pytestmark = pytest.mark.usefixtures("inline")


def added(result):
    return tuple(np.argwhere(result.masks["portal_mended"] > result.masks["portal"]).T)


def change(result, name, where, value):
    """Change voxels and their recorded volume alike, so that only the rule under test can object."""
    before = result.masks[name].sum()
    result.masks[name][where] = value
    result.summary[f"{name}_ml"] *= result.masks[name].sum() / before


def first(mask):
    return tuple(np.argwhere(mask)[0])


def shorter_diameter(result):
    row = result.lesion_rows[0]
    row["diameter_ends"][1][0] = row["diameter_ends"][0][0]
    row["diameter_mm"] = float(np.linalg.norm(np.subtract(*row["diameter_ends"])))


def mirrored(result):
    result.masks["tumor"] = result.masks["tumor"][:, :, ::-1]


FAULTS = {
    "does not contain the original": lambda r: change(r, "portal_mended", first(r.masks["portal"]), False),
    "has 2 links, and its audit has 1": lambda r: change(r, "portal_mended", (10, 16, 30), True),
    "crosses tumor": lambda r: change(r, "hepatic_mended", first(r.masks["tumor"]), True),
    "does not touch just two pieces": lambda r: change(
        r, "portal_mended", tuple(i[added(r)[2] > added(r)[2].min()] for i in added(r)), False
    ),
    "is not the original": mirrored,
    "another gap": lambda r: r.link_rows[0].update(gap_mm=1.0),
    "another volume": lambda r: r.link_rows[0].update(added_mm3=1.0),
    "turns too sharply": lambda r: r.link_rows[0].update(stop_angle=46),
    "unlike radii": lambda r: r.link_rows[0].update(stop_radius_mm=9),
    "volume of liver": lambda r: r.summary.update(liver_ml=3),
    "volume of lesion 2": lambda r: r.lesion_rows[1].update(volume_ml=3),
    "diameter of lesion 1": shorter_diameter,
    "is not 5.45 mm from portal": lambda r: r.lesion_rows[1].update(portal_distance_mm=5.45),
    "is not 5.55 mm from portal_mended": lambda r: r.lesion_rows[1].update(portal_mended_distance_mm=5.55),
    "axial diameter of lesion 1": lambda r: r.lesion_rows[0].update(axial_diameter_mm=9.0),
    "lesion 2 is not widest in slice 7": lambda r: r.lesion_rows[1].update(widest_slice=7),
    "short axis of lesion 1": lambda r: r.lesion_rows[0].update(short_axis_mm=1.8),
    "HU of lesion 1": lambda r: r.lesion_rows[0].update(mean_hu=r.lesion_rows[0]["mean_hu"] + 0.1),
    "HU of lesion 2": lambda r: r.lesion_rows[1].update(sd_hu=0.0),
    "lesion map differs": lambda r: r.lesion_rows.pop(),
}


def assert_caught(source, out, finding):
    (outcome,) = liver(source, out).outcomes
    assert outcome.state == "quarantined"
    assert "verification failed" in outcome.reason
    assert finding in outcome.reason
    assert not list(out.glob("cases/*"))


@pytest.mark.parametrize("finding", FAULTS)
def test_a_wrong_result_is_caught(monkeypatch, source, out, finding):
    analyse = execute.analyse

    def faulty(*args):
        FAULTS[finding](result := analyse(*args))
        return result

    monkeypatch.setattr(execute, "analyse", faulty)
    write(source / "a", phantom())
    if "HU" in finding:
        save(source / "a/ct.nii.gz", scan(phantom()), AFFINE)
    assert_caught(source, out, finding)


@pytest.mark.parametrize(
    ("rule", "value", "finding"),
    [("tubes.MIN_INSIDE", 0, "leaves the liver"), ("pairing.MAX_GAP_MM", 6, "another gap than is allowed")],
)
def test_a_kernel_that_breaks_a_rule_is_caught(monkeypatch, source, out, rule, value, finding):
    masks = phantom()
    if rule.endswith("INSIDE"):
        masks["liver"][21] = False
    else:
        masks["portal"][20:25] = False
    write(source / "a", masks)
    assert liver(source, out.with_name("sound"))[0].records["execution"]["measurements"]["portal_links"] == 0
    monkeypatch.setattr(f"ctprep.kernels.vessels.{rule}", value)
    assert_caught(source, out, finding)
