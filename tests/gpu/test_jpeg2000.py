"""A JPEG 2000 series gives the same voxels, or the same error, wherever it is decoded."""

import dicoms
import imagecodecs
import numpy as np
import pytest
from ctprep.engine.gpu.decoding import GpuDecoder
from ctprep.kernels.backend.device import get_device, is_on_gpu, to_host
from ctprep.storage.decoder import decoding_with
from ctprep.storage.dicom.index import Index
from ctprep.storage.discovery.find import discover
from ctprep.storage.errors import CaseError
from helpers import needs_shared, shared_study
from pydicom import uid
from pydicom.encaps import encapsulate


def lossless(pixels):
    return bytes(imagecodecs.jpeg2k_encode(pixels, reversible=True, codecformat="j2k"))


def write(folder, slices, encode=lossless, syntax=uid.JPEG2000Lossless):
    for n, d in enumerate(slices):
        d.PixelData = encapsulate([(encode[n] if type(encode) is list else encode)(d.pixel_array.copy())])
        d["PixelData"].VR, d.file_meta.TransferSyntaxUID = "OB", syntax
    dicoms.write(folder, slices)
    return folder


def is_decoded_on_the_gpu(folder):
    (scan,) = discover(folder, Index()).cases[0].scans

    def read(decoder):
        with decoding_with(decoder):
            try:
                array = scan.read(digests := {}).array
            except CaseError as error:
                return str(error), False
        return (array.dtype, to_host(array).tobytes(), digests), is_on_gpu(array)

    (on_host, _), (on_gpu, stayed) = read(None), read(GpuDecoder(get_device("cuda"), 10**10))
    assert on_gpu == on_host
    return stayed


@needs_shared
def test_a_real_series():
    assert is_decoded_on_the_gpu(shared_study("siemens_jpeg2000") / "ct")


def test_high_throughput_frames(source):
    def encode(pixels):
        return bytes(imagecodecs.htj2k_encode(pixels, reversible=True))

    assert is_decoded_on_the_gpu(write(source, dicoms.series(), encode, uid.HTJ2KLossless))


@pytest.mark.parametrize("padding", [None, -2000, 0])
def test_each_frame_keeps_its_own_rescaling_and_padding(source, padding):
    slices = dicoms.series()
    for n, d in enumerate(slices):
        hu = dicoms.hu_of(d)
        d.update({"PixelRepresentation": 1, "RescaleSlope": 0.5 if n > 8 else 1, "RescaleIntercept": 0})
        if n % 3:
            hu[:, :3] = hu[:, -2:] = hu[9, 9] = -3024 if padding is None else padding * float(d.RescaleSlope)
        if padding is not None:
            d.add_new("PixelPaddingValue", "SS", padding)
        dicoms.put(d, hu)
    assert is_decoded_on_the_gpu(write(source, slices))


FAULTS = {
    "lossy": lambda pixels: bytes(imagecodecs.jpeg2k_encode(pixels, 40, reversible=False, codecformat="j2k")),
    "cut short": lambda pixels: lossless(pixels)[:-40],
    "bytes missing": lambda pixels: lossless(pixels)[:-60] + lossless(pixels)[-40:],
    "another size": lambda pixels: lossless(pixels[1:].copy()),
    "no codestream": lambda pixels: bytes(100),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_doubtful_frame_sends_the_series_to_the_host(source, fault):
    assert not is_decoded_on_the_gpu(write(source, dicoms.series(), [lossless] * 5 + [FAULTS[fault]] + [lossless] * 6))


def test_a_decoder_that_disagrees_with_the_host_is_not_used(source, monkeypatch):
    decode = GpuDecoder.decode_jpeg2000
    monkeypatch.setattr(GpuDecoder, "decode_jpeg2000", lambda *args: decode(*args) << np.uint8(4))
    assert not is_decoded_on_the_gpu(write(source, dicoms.series()))


def test_each_bit_depth_is_compared_with_the_host_on_a_frame_that_is_not_blank(source, monkeypatch):
    def twelve_bits(pixels):
        return bytes(imagecodecs.jpeg2k_encode(pixels, reversible=True, codecformat="j2k", bitspersample=12))

    def scaling(decoder, frames):
        return decode(decoder, frames) << np.uint8(15 - (frames[0][42] & 127))

    slices, decode = dicoms.series(), GpuDecoder.decode_jpeg2000
    for d in slices[6:]:
        d.RescaleIntercept -= 1
    write(source, slices, [lossless] * 6 + [lambda pixels: twelve_bits(pixels * 0)] + [twelve_bits] * 5)
    assert is_decoded_on_the_gpu(source)
    monkeypatch.setattr(GpuDecoder, "decode_jpeg2000", scaling)
    assert not is_decoded_on_the_gpu(source)
