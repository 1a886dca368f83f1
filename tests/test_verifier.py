"""Plant a fault in the executor, and see that the case is never stored."""

from dataclasses import replace

import numpy as np
import pytest
import zarr
from ctprep.engine.prepare import execute, kind, plan
from helpers import add_case, prepare, scan


def on_result(name, change):
    def plant(monkeypatch):
        real = getattr(execute, name)
        monkeypatch.setattr(execute, name, lambda *args: np.ascontiguousarray(change(real(*args))))

    return plant


def shifted(name, axis):
    def plant(monkeypatch):
        real = getattr(execute, name)

        def shift(array, sampling, *args):
            matrix = sampling.matrix.copy()
            matrix[axis, 3] += 0.5
            return real(array, replace(sampling, matrix=matrix), *args)

        monkeypatch.setattr(execute, name, shift)

    return plant


def after_writing(damage):
    def plant(monkeypatch):
        real = kind.execute

        def run(plan, inputs, store, threads):
            execution = real(plan, inputs, store, threads)
            damage(store)
            return execution

        monkeypatch.setattr(kind, "execute", run)

    return plant


def wrong_map(monkeypatch):
    real = execute.sample_image
    monkeypatch.setattr(execute, "sample_image", lambda a, s, o, k, air: real(a, s, o, [(h + 2, v) for h, v in k], air))


def class_dropped_in_writing(monkeypatch):
    real = execute.write_shard
    monkeypatch.setattr(execute, "write_shard", lambda p, o, s, a, *rest: real(p, o, s, np.where(a == 2, 0, a), *rest))


def overeager_crop(monkeypatch):
    monkeypatch.setattr(plan, "union", lambda boxes: (slice(0, 20), *boxes[0][1:]))


def flip_a_byte(layer):
    def damage(store):
        shard = store.array_path(layer) / "c/0/0/0"
        data = bytearray(shard.read_bytes())
        data[len(data) // 3] ^= 1
        shard.write_bytes(data)

    return damage


def change_one_voxel(store):
    zarr.open_array(store.array_path())[3, 3, 3] += 1


def move_the_affine(store):
    group = zarr.open_group(store.path)
    ours = dict(group.attrs["ctprep"])
    ours["affine"][0][3] += 0.75
    group.attrs["ctprep"] = ours


FAULTS = {
    **{f"image flipped on {a}": on_result("sample_image", lambda r, a=a: np.flip(r, a)) for a in range(3)},
    **{f"labels flipped on {a}": on_result("sample_labels", lambda r, a=a: np.flip(r, a)) for a in range(3)},
    **{f"{name} shifted on {a}": shifted(name, a) for name in ("sample_image", "sample_labels") for a in range(3)},
    "wrong map": wrong_map,
    "NaN": on_result("sample_image", lambda r: r * np.nan),
    "class dropped by the kernel": on_result("sample_labels", lambda r: np.where(r == 2, 0, r)),
    "class dropped in writing": class_dropped_in_writing,
    "classes swapped": on_result("sample_labels", lambda r: np.uint8([0, 1, 3, 2])[r]),
    "crop cuts the body": overeager_crop,
    "image chunk corrupted": after_writing(flip_a_byte(None)),
    "label chunk corrupted": after_writing(flip_a_byte("segmentation")),
    "shard lost": after_writing(lambda store: (store.array_path() / "c/0/0/0").unlink()),
    "one voxel changed": after_writing(change_one_voxel),
    "affine moved": after_writing(move_the_affine),
}


@pytest.mark.parametrize("interpolation", ["linear", "cubic"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(source, out, monkeypatch, fault, interpolation):
    add_case(source, "c", *scan(shape=(90, 70, 40)))
    FAULTS[fault](monkeypatch)
    (outcome,) = prepare(source, out, task="abdomen", interpolation=interpolation).outcomes
    assert outcome.state == "quarantined"
    assert "verification failed" in outcome.reason
    assert not list(out.rglob("zarr.json"))
