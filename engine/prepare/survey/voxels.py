"""Measure one case's voxels for the cohort's profile."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from ....storage.cases import Case
from ....storage.files import digest_json, stamp
from ...flow import Flow, Outcome
from ...records import versions
from ...results_folder import ResultsFolder
from ..inputs import Inputs, survey
from ..kind import Prepare
from ..options import Options
from ..twins import voxel_digest


def survey_key(flow: Flow, options: Options, case: Case) -> str:
    """What a case's survey is cached under."""
    masks = [[mask.structures for mask in scan.masks] for scan in case.scans]
    files = stamp(file for file in case.files if file.exists())
    assert isinstance(flow.kind, Prepare)
    own = flow.kind.selection
    labels = [own.groups, own.crop_to, own.margin, dict(flow.kind.named) if own.groups or own.crop_to else {}]
    return digest_json([versions()["ctprep"], flow.policy.name, asdict(options.preference), files, masks, labels])


def survey_case(flow: Flow, options: Options, _: ResultsFolder, case: Case) -> Outcome:
    """The facts are the outcome's columns, and its seal is the `survey_key`.

    The key is taken first, so that a file which changes meanwhile is read again next time.
    """
    key = survey_key(flow, options, case)
    return replace(flow.survey(partial(_measure, options.margin), case), seal=key)


def _measure(margin: float, inputs: Inputs) -> dict[str, Any]:
    return survey(inputs, margin) | {"voxels": voxel_digest(inputs.image.array)}
