"""`export --format zarr`: a copy of a cohort to share, with neutral names and nothing that points to the source."""

import csv
from dataclasses import replace

from ...engine.outcome import Outcome
from ...engine.records import link
from ...engine.reruns import RUN_FILE
from ...engine.stored.sharing import WITHHELD, harmless, shared_files, write_shared
from ...engine.stored.writer import Writer
from ...storage.destination import Destination
from ...storage.formats.tables import write_table
from ..progress import Display
from ..results.cohort import Cohort, write_run
from ..results.report.page import write_report
from .folder import write_cases

TABLES = {"prepare": (), "register": (), "liver": ("lesions.csv", "bridges.csv")}
"""The jobs whose results can be shared, each with its own tables. A resection plan names who confirmed it."""


def write_shared_copy(cohort: Cohort, folder: Destination, display: Display) -> dict[str, str]:
    originals, copies = {outcome.case: outcome for outcome in cohort.outcomes}, dict[str, Outcome]()

    def write(writer: Writer) -> None:
        copies[writer.case.name] = write_shared(writer, originals[writer.case.name])

    descriptions = [RUN_FILE, "cases.csv", *TABLES[cohort.job]]
    problems = write_cases(folder, cohort, shared_files, write, display, descriptions)
    names, patients, groups, outcomes = {n: o.case for n, o in copies.items() if n not in problems}, {}, {}, []
    for name in sorted(names, key=names.__getitem__):  # the old order is that of the old names
        patient = patients.setdefault(cohort[name].patient, names[name])
        group = groups.setdefault(cohort[name].group, patient)
        outcomes.append(replace(copies[name], patient=patient, same_scan=group * (group != patient)))
    decision = harmless(cohort.records.get("decision", {}), ("choice", "recipe", "patch_size", "inherited_classes"))
    run = {"job": cohort.job, "options": harmless(cohort.options, ("task", "phase")), "notes": [], "seconds": 0.0}
    run |= {"records": link({"decision": decision | {"policy": WITHHELD}}), "dealt": {}}
    with folder.writing(descriptions) as path:
        write_run(path(RUN_FILE).parent, run, outcomes)
        rows = [
            {
                "case": o.case,
                "state": o.state,
                "split": o.split,
                "patient": o.patient,
                **o.columns,
                "review": "; ".join(o.findings),
            }
            for o in outcomes
        ]
        write_table(path("cases.csv"), list(dict.fromkeys(column for row in rows for column in row)), rows)
        for table in (table for table in TABLES[cohort.job] if (cohort.path / table).exists()):
            read = csv.DictReader((cohort.path / table).read_text("utf-8").splitlines())
            rows = [row | {"case": names[row["case"]]} for row in read if row["case"] in names]
            write_table(path(table), read.fieldnames or (), sorted(rows, key=lambda row: row["case"]))
    write_report(Cohort(folder.root))
    return problems
