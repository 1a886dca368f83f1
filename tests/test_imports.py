"""The import rules. Imports inside functions count; those only for type checking do not."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("ctprep", exclude_type_checking_imports=True, cache_dir=None)


def test_imports_run_one_way(graph):
    layers = ["jobs", "engine", grimp.Layer("kernels", "storage", independent=True)]
    assert not graph.find_illegal_dependencies_for_layers(layers, containers={"ctprep"})
    assert graph.chain_exists("ctprep.jobs.driver", "ctprep.storage.files")


def test_no_modules_import_each_other_in_a_circle(graph):
    TopologicalSorter({name: graph.find_modules_directly_imported_by(name) for name in graph.modules}).prepare()


def test_no_folders_of_the_job_layer_do_either(graph):
    assert not graph.nominate_cycle_breakers("ctprep.jobs")


def test_no_context_variable_steers_a_job():
    """What a job does follows from its specification. Nothing in the job layer may reach around that."""
    sources = {path.relative_to(ROOT): path.read_text() for path in (ROOT / "jobs").rglob("*.py")}
    assert sources
    assert not [path for path, text in sources.items() if re.search(r"\bcontextvars\b|^\s*global ", text, re.MULTILINE)]
