"""The docs are true: their examples run, their links lead somewhere, and the API reference is current.

Each page's `sh` and `python` blocks run in order, in a folder of the inputs that `samples` makes. An example that needs
something outside, such as a cluster or a download, is checked without being run. So is a block that follows the line
`<!-- not run -->`.
"""

import ast
import doctest
import functools
import importlib
import inspect
import os
import re
import runpy
import shlex
import shutil
import sys
import tomllib
import types
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
import real_studies
import samples
from ctprep import jobs
from ctprep.jobs.cli import app
from helpers import needs, needs_shared, table
from markdown_it import MarkdownIt
from typer.main import get_command
from typer.testing import CliRunner

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = sorted(path for name in ("engine", "jobs", "kernels", "storage") for path in (ROOT / name).rglob("*.py"))
OUTSIDE = re.compile(
    r"ctprep (serve|mcp)|--(serve|scheduler|llm-url|segmenter)|"
    r"\b(scheduler|llm_url|segmenter)=|\b(cuda|cupy|bench)\b|submit\((?!.*dry_run=True)",
    re.DOTALL,
)
PLACEHOLDER = re.compile(r"(?<![\w$-])(?:INPUT|OUT|FIXED|MOVING|FOLDER)\b|\[(?:options|--)")


def blocks(page):
    """The language and the text of each block of code, and whether it is to be run."""
    tokens = MarkdownIt().parse(page.read_text())
    for before, token in zip([tokens[0], *tokens], tokens, strict=False):
        if token.type == "fence" and token.info in ("sh", "python"):
            yield token.info, token.content, not before.content.startswith("<!-- not run")


@functools.cache
def template(root):
    samples.write_inputs(root)
    samples.write_results(root)
    return root


def is_made_by(code, result, job):
    """Whether the first line that names the folder `result` makes it from nothing."""
    first = next((line for line in code.splitlines() if re.search(rf'[ "]{result}[/"]', line)), "")
    runs_job = re.search(rf'ctprep {job} |\b{job}\(|specify\("{job}"', first)
    return runs_job and not re.search("recipe|overwrite", first) and not OUTSIDE.search(first)


@pytest.fixture
def enter_samples(tmp_path, tmp_path_factory, monkeypatch, inline):
    """A function that makes a fresh copy of the samples the working directory, for the code that it is given.

    Results that the code makes for itself are left out.
    """

    def enter(code):
        shutil.rmtree(folder := tmp_path / "examples", ignore_errors=True)
        shutil.copytree(template(tmp_path_factory.getbasetemp() / "samples"), folder)
        for result, job in samples.RESULTS.items():
            if is_made_by(code, result, job):
                shutil.rmtree(folder / result)
        monkeypatch.chdir(folder)

    for name in ("nnUNet_raw", "nnUNet_preprocessed"):
        monkeypatch.setenv(name, name)
    monkeypatch.chdir(tmp_path)
    yield enter
    shutil.rmtree(tmp_path / "examples", ignore_errors=True)


def check_options(words):
    group = get_command(app)
    assert words[0] in group.list_commands(None) or words[0].startswith("-"), f"ctprep has no command {words[0]}"
    named = [group, *filter(None, (group.get_command(None, word) for word in words))]
    known = {flag for command in named for option in command.params for flag in option.opts + option.secondary_opts}
    flags = {word.strip("[]").partition("=")[0] for word in words if word.lstrip("[").startswith("--")}
    assert flags <= {*known, "--help"}


def run_line(line, is_run):
    """Only ctprep is run. What other programs are asked for must exist."""
    words = shlex.split(os.path.expandvars(line), comments=True)
    if words[:1] == ["ctprep"]:
        check_options(words[1:])
        command = shlex.join(words)
        if is_run and not (OUTSIDE.search(command) or PLACEHOLDER.search(command)):
            words[2:2] = ["--dry-run"] if words[1] == "submit" else []
            result = CliRunner().invoke(app, words[1:], catch_exceptions=False)
            assert result.exit_code == 0, f"{line}\n{result.output}"
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for asked in re.findall(r'"\.\[([\w,]+)\]"', line):
        assert set(asked.split(",")) <= set(extras), line
    if words[:1] == ["make"]:
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text(), line


def check_calls(code):
    """For code that is not run: what it imports from ctprep exists, and takes the keywords that it is given."""
    tree, imported = ast.parse(code), {name: getattr(jobs, name) for name in jobs.__all__}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ctprep"):
            imported |= {name.name: getattr(importlib.import_module(node.module), name.name) for name in node.names}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and (function := imported.get(getattr(node.func, "id", None))):
            inspect.signature(function).bind_partial(**{word.arg: None for word in node.keywords if word.arg})


def run_page(page, monkeypatch):
    """Returns the variables that its Python code leaves."""
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    for language, code, is_run in blocks(page):
        if language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                run_line(line, is_run)
        elif not is_run or OUTSIDE.search(code):
            check_calls(code)
        else:
            if re.search(r"torch|monai|(Patch|Case)Dataset", code):
                needs("monai")
            exec(compile(code, f"<{page.name}>", "exec"), vars(module))
    return vars(module)


@pytest.mark.parametrize("page", [p for p in PAGES if p.stem != "tutorial" and any(blocks(p))], ids=lambda p: p.name)
def test_the_examples_of_a_page_run(page, enter_samples, monkeypatch):
    enter_samples("".join(code for _, code, _ in blocks(page)))
    run_page(page, monkeypatch)


def follow_tutorial(text, folder, monkeypatch):
    """Returns the Dice score of each class."""
    torch, page = needs("torch"), folder / "tutorial.md"
    page.write_text(text)
    monkeypatch.chdir(folder)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on shared cores its threads would mostly wait for each other
    try:
        run_page(page, monkeypatch)
    finally:
        torch.set_num_threads(threads)
    return {row["class"]: float(row["dice"]) for row in table(next(folder.glob("**/scores.csv")))}


def test_the_tutorial_needs_no_data_and_its_network_learns(tmp_path, monkeypatch, inline):
    dice = follow_tutorial((ROOT / "docs/tutorial.md").read_text().partition("## 7. ")[0], tmp_path, monkeypatch)
    assert dice["liver"] > 0.8
    assert sum(dice.values()) / 4 > 0.7


@needs_shared
def test_the_tutorial_takes_real_zipped_studies_to_a_seg(tmp_path, monkeypatch, inline):
    first, _, second = (ROOT / "docs/tutorial.md").read_text().partition("## 7. ")
    function = re.search(r"```python\nimport torch.*?```\n", first, re.DOTALL)[0]
    real_studies.write_zips(tmp_path / "studies")
    (tmp_path / "liver.toml").write_text(re.search(r"```toml\n(.*?)```", second, re.DOTALL)[1])
    assert follow_tutorial(function + second, tmp_path, monkeypatch)["liver"] > 0.55
    (seg,), (restored,) = tmp_path.glob("liver/for-pacs/*.dcm"), tmp_path.glob("liver/restored/*.gz")
    assert np.count_nonzero(pydicom.dcmread(seg).pixel_array) == np.count_nonzero(nib.load(restored).dataobj)


@pytest.mark.parametrize(
    "path", [p for p in SOURCES if ">>> " in p.read_text()], ids=lambda p: str(p.relative_to(ROOT))
)
def test_the_examples_in_docstrings_run(path, enter_samples):
    if path.parent.name == "training":
        needs("monai")
    name = ".".join(["ctprep", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__")
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    found = [test for test in doctest.DocTestFinder().find(importlib.import_module(name)) if test.examples]
    assert sum(len(test.examples) for test in found) >= len(re.findall(r"^\s*>>> ", path.read_text(), re.MULTILINE))
    for test in found:
        if OUTSIDE.search(code := "".join(example.source for example in test.examples)):
            check_calls(code)
        else:
            if name.startswith("ctprep.jobs"):
                enter_samples(code)
            assert not runner.run(test).failed


@functools.cache
def anchors(page):
    tokens = MarkdownIt().parse(page.read_text())
    titles = [tokens[n + 1].content for n, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere_and_every_page_is_linked():
    broken, reached = [], set()
    for page in PAGES:
        spans = [
            span for token in MarkdownIt().enable("table").parse(page.read_text()) for span in token.children or ()
        ]
        for link in filter(None, (span.attrs.get("href") or span.attrs.get("src") for span in spans)):
            file, _, anchor = link.partition("#")
            reached.add(target := (page.parent / file).resolve() if file else page.resolve())
            if "://" not in link and not (target.exists() and (not anchor or anchor in anchors(target))):
                broken.append(f"{page.name}: {link}")
    assert broken == []
    assert {page.resolve() for page in PAGES[1:]} <= reached


@pytest.fixture
def reference():
    needs("monai")
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "docs/scripts/reference.py")))


def test_the_api_reference_is_current(reference):
    assert reference.PAGE.read_text() == reference.page(), "Run: python docs/scripts/reference.py"


def test_every_public_parameter_and_attribute_is_described(reference):
    entries = [entry for module in reference.PUBLIC for entry in reference.entries(module)]
    assert {"prepare", "PatchDataset", "resample", "Simulator"} <= {entry.title for entry in entries}
    assert [name for entry in entries for name in entry.undescribed()] == []
