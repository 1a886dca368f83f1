"""Slow, obvious versions of what the kernels do."""

import itertools

import numpy as np
from scipy import ndimage

ORIENTATIONS = [
    np.eye(3)[list(order)] * signs
    for order in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]


def noise(shape, seed=0, dtype=np.int16):
    return np.random.default_rng(seed).integers(-1024, 3072, shape).astype(dtype)


def blobs(shape, classes, seed=0):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    return np.digitize(field, np.quantile(field, np.linspace(0, 1, classes + 1)[1:-1])).astype(np.uint8)


def coordinates(sampling):
    index = np.indices(sampling.shape).reshape(3, -1)
    at = sampling.matrix[:, :3] @ index + sampling.matrix[:, 3:]
    if (known := sampling.slices) is not None:
        ends = [known[0] - 99 * (known[1] - known[0]), *known, known[-1] + 99 * (known[-1] - known[-2])]
        at[0] = np.interp(at[0], ends, [-99, *range(len(known)), len(known) + 98])
    return at.reshape(3, *sampling.shape)


def interpolate(array, at, order, outside=0.0):
    mode = "nearest" if order == 1 else "mirror"
    values = ndimage.map_coordinates(array.astype(float), at, order=order, mode=mode)
    inside = np.all([(line >= -0.5) & (line < n - 0.5) for line, n in zip(at, array.shape, strict=True)], axis=0)
    return np.where(inside, values, outside)


def assert_argmax(result, labels, at, tie=1e-5):
    """The result is the argmax of the linearly interpolated one-hot channels, apart from ties."""
    classes = np.union1d(labels, [0])
    channels = np.array([interpolate(labels == value, at, 1, outside=float(value == 0)) for value in classes])
    assert np.isin(result, classes).all()
    chosen = np.take_along_axis(channels, np.searchsorted(classes, result)[None], axis=0)[0]
    assert (chosen >= channels.max(axis=0) - tie).all()


def ball(radius):
    return ((np.indices([2 * radius + 1] * 3) - radius) ** 2).sum(axis=0) <= radius**2


def body(hu):
    pieces, _ = ndimage.label(hu > -500)
    largest = pieces == np.bincount(pieces.ravel())[1:].argmax() + 1
    return ndimage.binary_erosion(ndimage.binary_dilation(largest, ball(2)), ball(2), border_value=1)
