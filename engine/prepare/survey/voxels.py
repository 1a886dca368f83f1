"""Measure one case's voxels for the cohort's profile."""

from dataclasses import replace

from ....storage.cases import Case
from ....storage.files import digest_json, stamp
from ...flow import Flow
from ...outcome import Outcome
from ...records import versions
from ...results_folder import ResultsFolder
from ..kind import Prepare


def survey_key(flow: Flow, case: Case) -> str:
    """What a case's survey is cached under."""
    assert isinstance(flow.kind, Prepare)
    masks = [[mask.structures for mask in scan.masks] for scan in case.scans]
    files = stamp(file for file in case.files if file.exists())
    return digest_json([versions()["ctprep"], flow.policy.name, flow.kind.survey_settings, files, masks])


def survey_case(flow: Flow, _: ResultsFolder, case: Case) -> Outcome:
    """The facts are the outcome's columns, and its seal is the `survey_key`.

    The key is taken first, so that a file which changes meanwhile is read again next time.
    """
    assert isinstance(flow.kind, Prepare)
    key = survey_key(flow, case)
    return replace(flow.survey(flow.kind.survey, case), seal=key)
