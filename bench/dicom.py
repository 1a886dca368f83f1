"""DICOM cohorts at native spacing beside dcm2niix, the decoders, and the index."""

import io
import shutil
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
from ctprep.storage.dicom.index import Index
from ctprep.storage.dicom.pixels import open_frames
from pydicom import uid
from pydicom.encaps import encapsulate

from . import data
from .cohort import CTPREP
from .measure import CORES, call, command, figure, row

DCM2NIIX = Path(sys.executable).with_name("dcm2niix")
CODERS = {
    uid.JPEGLosslessSV1: lambda p: imagecodecs.jpeg8_encode(p.view(np.uint16), lossless=True, bitspersample=16),
    uid.JPEG2000Lossless: lambda p: imagecodecs.jpeg2k_encode(p, reversible=True, codecformat="j2k"),
}


def studies(count, syntax=None):
    """Copies of the full-size series in turn, each under UIDs of its own."""
    folder = data.CACHE / f"dicom-{count}-{syntax}"
    if not (folder / "done.txt").exists():
        for first, name in enumerate(data.SCANS):
            for n, file in enumerate(data.series_files(name)):
                d = pydicom.dcmread(file)
                if syntax:
                    d.PixelData = encapsulate([bytes(CODERS[syntax](d.pixel_array))])
                    d["PixelData"].VR, d.file_meta.TransferSyntaxUID = "OB", syntax
                for number in range(first, count, len(data.SCANS)):
                    d.StudyInstanceUID, d.SeriesInstanceUID = f"2.25.{number + 1}", f"2.25.{number + 1}.1"
                    (folder / str(number)).mkdir(parents=True, exist_ok=True)
                    d.save_as(folder / str(number) / f"{n}.dcm")
        (folder / "done.txt").touch()
    return folder


def cohort(title, count, syntax=None, target=None):
    source = studies(count, syntax)
    options = ("--spacing", "native", "--intensity", "hu", "--no-crop", "--device", "cpu")
    each = f'mkdir "$2"; seq 0 {count - 1} | xargs -P {CORES} -I % "$0" -z y -f study% -o "$2" "$1"/%'
    peer = command(lambda out: ["sh", "-c", each, DCM2NIIX, source, out], 2)
    ours = command(lambda out: [CTPREP, "prepare", source, out, *options], 2)
    row(f"{count} DICOM studies, {title}", ours, {"dcm2niix -z y": peer}, target)


def decoders():
    for name in ("jpeg_lossless_sv1", "jpegls_lossless", "jpeg2000_lossless", "rle"):
        path = data.dicom("transfer_syntaxes") / name / "CTImage.dcm"
        (listing,), content = Index().read([[str(path)]]), path.read_bytes()
        frame, d = listing.frames[0], pydicom.dcmread(io.BytesIO(content))
        decoder = pydicom.pixels.get_decoder(d.file_meta.TransferSyntaxUID)
        plugins = set(decoder.available_plugins)
        peers = {f"pydicom with {p}": call(lambda p=p: decoder.as_array(d, decoding_plugin=p), 0.4) for p in plugins}  # noqa: B023
        ours = call(lambda: open_frames(content, frame["offset"], listing.part(frame).encoding)(0), 0.4)  # noqa: B023
        row(f"Decoding a slice, {name}", ours, peers)


def headers(count):
    """`count` files with a real header and a few pixels, 200 to a study."""
    folder, d = data.CACHE / f"headers-{count}", pydicom.dcmread(data.series_files("liver")[0])
    d.Rows = d.Columns = 16
    d.PixelData = np.arange(256, dtype="<i2").tobytes()
    d.StudyInstanceUID, d.SeriesInstanceUID = "2.25.1000000", "2.25.1000000.1"
    if not (folder / "done.txt").exists():
        shutil.rmtree(folder, ignore_errors=True)
        for n in range(200):
            d.ImagePositionPatient[2], d.SOPInstanceUID, buffer = 2.5 * n, f"2.25.1000000.1.{n}", io.BytesIO()
            d.save_as(buffer)
            for number in range(count // 200):
                (folder / str(number)).mkdir(parents=True, exist_ok=True)
                content = buffer.getvalue().replace(b"2.25.1000000", b"2.25.%d" % (1000000 + number))
                (folder / str(number) / f"{n}.dcm").write_bytes(content)
        (folder / "done.txt").touch()
    result = command(lambda _: [CTPREP, "inspect", folder, "--device", "cpu"], 2)
    figure(f"Inspecting {count:,} files", f"{result.seconds:.1f} s, {result.peak_bytes / 1e6:.0f} MB")


def run():
    for count in (24, 96):
        cohort("uncompressed", count, target=5)
    cohort("JPEG lossless", 24, uid.JPEGLosslessSV1)
    cohort("JPEG 2000", 4, uid.JPEG2000Lossless)
    decoders()
    for count in (10_000, 100_000):
        headers(count)
