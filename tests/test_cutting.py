import copy

import numpy as np
import pytest
from ctprep.engine.resection.sequence.cells import why_no_blood
from ctprep.engine.resection.sequence.rankers import ALLOWANCE_ML, baseline, nearest_first, serpentine, shielded
from ctprep.kernels.cutting import Simulator, blood_by_step
from sheets import Reference, ragged, scene


@pytest.mark.parametrize(("make", "count"), [(scene, 4), (ragged, 60)])
def test_the_compiled_simulator_follows_the_plain_one(make, count):
    bled = 0
    for seed in range(count):
        rng, ours, theirs, exposed = np.random.default_rng(seed), Simulator(*make(seed)), Reference(*make(seed)), []
        assert list(map(tuple, ours.places.tolist())) == theirs.cells
        while targets := theirs.targets():
            assert [theirs.cells[n] for n in ours.targets] == targets
            assert set(ours.candidates(6)) <= set(ours.targets)
            cell = ours.next_in_order if rng.random() < seed % 4 / 3 else rng.choice(ours.targets)
            before, move = ours.here, ours.cut(cell)
            theirs.cut(theirs.cells[cell])
            exposed += [move.exposed] * (len(move.travel) + move.steps)
            assert (ours.minutes * 60, ours.blood_ml) == pytest.approx((theirs.seconds, theirs.blood), abs=1e-6)
            if before >= 0 and -1 not in move.travel:
                assert ours.is_cut[move.travel].all()
                assert (abs(np.diff(ours.places[[before, *move.travel, cell]], axis=0)).sum(axis=1) == 1).all()
        assert ours.is_done and ours.is_cut.all()
        assert blood_by_step(np.array(exposed))[-1] == pytest.approx(theirs.blood)
        bled += theirs.blood > 0
    assert bled >= count // 4


def test_a_vessel_that_opens_with_the_clamp_bleeds_at_the_published_rate():
    vessel = np.zeros((1, 220), bool)
    vessel[0, -2:] = True
    minutes, blood = baseline(Simulator(np.ones_like(vessel), vessel))
    assert (minutes, blood) == pytest.approx((221 * 4.17 / 60, 14.875 * 32 * 3 * 4.17 / 60))


def test_a_large_vessel_is_sealed_no_faster_than_tissue_is_cut():
    tissue, vessel = np.ones((20, 30), bool), np.zeros((20, 30), bool)
    vessel[4:15, 4:15] = True
    assert baseline(Simulator(tissue, vessel))[0] >= baseline(Simulator(tissue, ~tissue))[0]


def test_blood_is_given_only_for_sheets_like_those_that_the_constants_were_made_for():
    tissue, vessel = np.ones((20, 30), bool), np.zeros((20, 30), bool)
    vessel[5, 3:24:5] = True
    assert not why_no_blood(Simulator(tissue, vessel), True)
    assert "400 cells with 4 vessels" in why_no_blood(Simulator(tissue[:, :20], vessel[:, :20]), True)
    assert "no vessels" in why_no_blood(Simulator(tissue, ~tissue), True)
    vessel[5:10, 3] = True
    assert "5 vessels of up to 5" in why_no_blood(Simulator(tissue, vessel), True)


def run(start, order):
    (end := start.copy()).follow(order)
    assert end.is_done
    return end.minutes, end.blood_ml


def test_a_rollout_is_the_serpentine_and_changes_nothing():
    for start in (Simulator(*make(seed)) for make in (scene, ragged) for seed in range(5)):
        assert baseline(start) == run(start, shielded(start, serpentine))
        assert start.steps == 0


def test_outside_that_range_time_follows_area_whatever_the_shape():
    """In serpentine order, the tool goes around the bay for every row."""
    tissue, vessel = np.ones((30, 24), bool), np.zeros((30, 24), bool)
    tissue[4:, 9:15], vessel[10:18, 2:7] = False, True
    start, least = Simulator(tissue, vessel), tissue.sum() * 4.17 / 60
    assert least <= run(start, nearest_first(start))[0] < 1.25 * least < baseline(start)[0] / 2


def test_the_search_beats_the_serpentine_on_generated_scenes():
    """The benchmark runs 256 of them."""
    starts = [Simulator(*scene(seed)) for seed in range(32)]
    before, after = np.array([(baseline(start), run(start, shielded(start))) for start in starts]).transpose(1, 2, 0)
    assert (after[1] <= before[1] + 16.07).all()
    assert before[0].mean() - after[0].mean() >= 1.2
    assert after[1].mean() <= before[1].mean() / 2


def test_the_shield_holds_any_ranker_to_the_budget():
    rng = np.random.default_rng(0)

    def reckless(simulator, _):
        """Leaves vessels open for as long as it can."""
        return sorted(rng.permutation(simulator.targets), key=lambda cell: simulator.vessels[cell] >= 0)[:3]

    def meddling(simulator, candidates):
        simulator.cut(candidates[-1])
        return [-1, 10**9, None, "3", 2.5, simulator.here]

    start = Simulator(*scene(1))
    budget, free = baseline(start)[1] + ALLOWANCE_ML, start.copy()
    while not free.is_done:
        free.cut(reckless(free, [])[0])
    assert free.blood_ml > 2 * budget
    for ranker in (reckless, meddling, lambda *_: ()):
        assert run(start, shielded(start, ranker))[1] <= budget


def test_only_a_target_can_be_cut():
    with pytest.raises(ValueError, match="cannot be cut next"):
        Simulator(*scene(0)).cut(300)


def test_a_deep_copy_is_cut_by_itself():
    start = Simulator(*scene(0))
    other = copy.deepcopy(start)
    other.cut(other.next_in_order)
    assert (start.steps, other.steps > 0) == (0, True)
