"""The real scans that have a liver mask, zipped as the tutorial's second part expects them."""

import shutil
import tempfile
from pathlib import Path

import dicoms
import nibabel as nib
import numpy as np
import pydicom
from helpers import SHARED, save, shared_study


def _write_mask(path, labels, is_liver):
    labels = nib.load(labels)
    save(path, is_liver(np.asarray(labels.dataobj)).astype(np.uint8), labels.affine)


def _decathlon(folder):
    shutil.copy(SHARED / f"nifti/msd_liver_small/imagesTr/{folder.name}.nii.gz", folder / "ct.nii.gz")
    labels = SHARED / f"nifti/msd_liver_small/labelsTr/{folder.name}.nii.gz"
    _write_mask(folder / "liver.nii.gz", labels, lambda values: values > 0)


def _with_seg(folder):
    for part in ("ct", "seg"):
        shutil.copytree(shared_study("liver_3slice_seg") / part, folder / part)


def _with_mask(folder):
    """An anonymiser has blanked this study's UIDs, and a SEG needs them."""
    study, uids = shared_study("siemens_jpeg2000"), {key: dicoms.uid(key) for key in ("Study", "Series")}
    for d in (slices := list(map(pydicom.dcmread, sorted((study / "ct").iterdir())))):
        d.SOPClassUID, d.SOPInstanceUID = d.file_meta.MediaStorageSOPClassUID, d.file_meta.MediaStorageSOPInstanceUID
        d.update({f"{key}InstanceUID": uid for key, uid in uids.items()})
    dicoms.write(folder / "ct", slices)
    _write_mask(folder / "liver.nii.gz", study / "reference/example_seg_dicom.nii.gz", lambda values: values == 5)


STUDIES = {
    "train/liver_31": _decathlon,
    "train/liver_45": _decathlon,
    "train/dcmqi": _with_seg,
    "test/totalsegmentator": _with_mask,
}


def write_zips(root):
    for name, fill in STUDIES.items():
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, Path(name).name)).mkdir()
            fill(folder)
            shutil.make_archive(str(root / name), "zip", folder)
