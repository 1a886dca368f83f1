"""Inflating and chunk encoding on the device, against zlib and Blosc."""

import gzip
import os
import zlib

import google_crc32c
import imagecodecs
import numcodecs
import numpy as np
import pytest
from ctprep.kernels.backend.device import device_of
from ctprep.kernels.codecs.blosc import encode_chunks
from ctprep.kernels.codecs.inflate import inflate_gzip
from isal import igzip

pytestmark = pytest.mark.skipif(os.environ.get("CTPREP_TEST_DEVICE", "cpu") == "cpu", reason="only a GPU runs these")


def inflate(run, packed, max_bytes=2**30):
    out = inflate_gzip(device_of(run.xp.empty(1)), np.frombuffer(packed, np.uint8), max_bytes)
    return None if out is None else out.get().tobytes()


def content(kind, size, seed=0):
    rng = np.random.default_rng(seed)
    if kind == "scan":
        return (rng.normal(0, 12, size // 2) + np.arange(size // 2) // 97 % 5 * 200).astype(np.int16).tobytes()
    if kind == "mask":
        return (
            np.repeat(rng.integers(0, 3, 40), rng.multinomial(size, rng.dirichlet([0.2] * 40))).astype("u1").tobytes()
        )
    return rng.bytes(size) if kind == "noise" else bytes(size)


def compress(parts, level=6, strategy=zlib.Z_DEFAULT_STRATEGY, flush=zlib.Z_BLOCK, memory=8):
    packer = zlib.compressobj(level, zlib.DEFLATED, 31, memory, strategy)
    return b"".join(packer.compress(part) + packer.flush(flush) for part in parts[:-1]) + (
        packer.compress(parts[-1]) + packer.flush()
    )


WRITERS = {
    "zlib 1": lambda data: compress([data], 1),
    "zlib 9": lambda data: compress([data], 9),
    "small blocks": lambda data: compress([data], memory=1),
    "stored": lambda data: compress([data], 0),
    "fixed": lambda data: compress([data], strategy=zlib.Z_FIXED),
    "no copies": lambda data: compress([data], strategy=zlib.Z_HUFFMAN_ONLY),
    "runs": lambda data: compress([data], strategy=zlib.Z_RLE),
    "in parallel": lambda data: compress(
        [data[: len(data) // 2], data[len(data) // 2 :], b""], flush=zlib.Z_SYNC_FLUSH
    ),
    "padded": lambda data: compress([data[: len(data) // 2], data[len(data) // 2 :]], flush=zlib.Z_PARTIAL_FLUSH),
    "ISA-L 0": lambda data: igzip.compress(data, 0),
    "ISA-L 1": lambda data: igzip.compress(data, 1),
    "libdeflate": lambda data: imagecodecs.gzip_encode(data, level=12),
}


@pytest.mark.parametrize("kind", ["scan", "mask", "noise", "zeros"])
@pytest.mark.parametrize("writer", WRITERS)
def test_inflating_gives_the_original(run, kind, writer):
    if run.small and (kind, writer) not in (("scan", "zlib 1"), ("mask", "fixed"), ("noise", "stored")):
        pytest.skip("the simulator is slow")
    for size in (500,) if run.small else (2, 3000, 400_000):
        data = content(kind, size)
        assert inflate(run, WRITERS[writer](data)) == data


def test_blocks_of_every_kind_follow_each_other(run):
    if run.small:
        pytest.skip("the simulator is slow")
    for seed in range(20):
        rng = np.random.default_rng(seed)
        sizes = {"scan": 40_000, "noise": 90_000, "mask": 300_000, "zeros": 30}
        kinds = ["scan", *rng.choice(list(sizes), 3), "scan", *rng.choice(list(sizes), 2)]
        parts = [content(kind, sizes[kind], 10 * seed + n) for n, kind in enumerate(kinds)]
        assert inflate(run, compress(parts)) == b"".join(parts), kinds


def test_a_stream_stored_inside_another_is_no_start(run):
    if run.small:
        pytest.skip("the simulator is slow")
    parts = [content("scan", 50_000), compress([content("scan", 200_000, 1)], memory=5), content("scan", 50_000, 2)]
    assert inflate(run, compress(parts)) == b"".join(parts)


def test_a_false_start_inside_a_block_is_dropped(run, monkeypatch):
    from ctprep.kernels.codecs.inflate import _Stream

    if run.small:
        pytest.skip("the simulator is slow")
    find, data = _Stream.find_starts, content("scan", 300_000)
    for seed in range(10):
        false = np.random.default_rng(seed).integers(100, 8 * len(packed := compress([data])) - 100, 2).tolist()
        monkeypatch.setattr(_Stream, "find_starts", lambda stream, false=false: sorted({*find(stream), *false}))
        assert inflate(run, packed) == data


def test_header_fields_are_passed_and_unusual_files_are_left_to_the_host(run):
    data = content("mask", 300)
    packed = gzip.compress(data)
    assert inflate(run, packed[:3] + b"\x1c" + packed[4:10] + b"\2\0ab" + b"name\0note\0" + packed[10:]) == data
    for unusual in (packed + packed, packed + bytes(8), packed[:-1], packed[:12], gzip.compress(b""), data):
        assert inflate(run, unusual) is None
    assert inflate(run, packed, max_bytes=299) is None
    assert inflate(run, packed[:-8] + bytes(4) + packed[-4:]) is None


def test_a_copy_from_before_the_start_is_refused_even_with_the_right_checksum(run):
    packer = zlib.compressobj(wbits=-15, zdict=bytes(100))
    stream = packer.compress(bytes(50)) + packer.flush()
    assert inflate(run, gzip.compress(b"")[:10] + stream + gzip.compress(bytes(50))[-8:]) is None


def test_fuzzed_streams_give_zlibs_bytes_or_none(run):
    """With NUMBA_BOUNDSCHECK=1, as one test runs it, any read or write outside an array fails too."""
    rng, refused = np.random.default_rng(0), 0
    sound = [write(content(kind, 6000)) for write in WRITERS.values() for kind in ("scan", "mask")]
    for _ in range(trials := 0 if run.small else int(os.environ.get("CTPREP_FUZZ_TRIALS", 400))):
        packed = bytearray(sound[rng.integers(len(sound))])
        at = int(rng.integers(10, min(len(packed) - 8, rng.choice([100, 10**6]))))
        damage = [bytes([packed[at] ^ 1 << int(rng.integers(8))]), b"", rng.bytes(40), b"\xff" * 300, bytes(300)]
        packed[at : at + int(rng.choice([1, 1, 50, len(packed) - 8 - at]))] = damage[rng.integers(5)]
        if (found := inflate(run, bytes(packed))) is None:
            refused += 1
        else:
            assert found == zlib.decompress(packed, 31)
    assert refused >= 0.9 * trials


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "float32"])
def test_encoded_chunks_are_read_by_both_blosc_builds(run, dtype):
    rng, is_sparse = np.random.default_rng(0), dtype.startswith("u")
    cases = [((3, 2, 5), (2, 2, 3))] + [((1, 1, 1), (1, 1, 1)), ((40, 70, 90), (27, 35, 45))] * (not run.small)
    for shape, chunk in cases:
        array = np.frombuffer(rng.bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype).reshape(shape).copy()
        array[: chunk[0] // 2], array[chunk[0] :, :, : chunk[2]] = 7, 0
        data, sizes = encode_chunks(run.xp.asarray(array), chunk, dtype != "float32", is_sparse)
        padded = np.pad(array, [(0, -n % step) for n, step in zip(shape, chunk, strict=True)])
        corners = list(np.ndindex(*(np.array(padded.shape) // chunk)))
        assert (len(sizes), len(data)) == (len(corners), sizes.sum())
        for corner, encoded in zip(corners, np.split(data, np.cumsum(sizes)[:-1]), strict=True):
            expected = padded[tuple(slice(n * step, n * step + step) for n, step in zip(corner, chunk, strict=True))]
            if is_sparse and not expected.any():
                assert encoded.size == 0
                continue
            frame = encoded[:-4].tobytes()
            assert google_crc32c.value(frame).to_bytes(4, "little") == encoded[-4:].tobytes()
            assert imagecodecs.blosc_decode(frame) == numcodecs.Blosc().decode(frame) == expected.tobytes()
