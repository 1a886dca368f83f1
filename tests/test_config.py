"""--config, and the config.toml that each run writes."""

import pytest
from ctprep import jobs
from ctprep.engine.volumes.phantoms import write_cohort
from ctprep.jobs.cli import app
from ctprep.storage.errors import UsageError
from typer.testing import CliRunner


@pytest.fixture
def config(tmp_path):
    def write(text):
        (path := tmp_path / "project.toml").write_bytes(text.encode())
        return path

    return write


def test_a_file_says_what_flags_say_and_flags_override_it(tmp_path, config):
    text = (
        "\ufeffWorkers = 1\r\n[prepare]\ninput = 'in'\nall-series = true\nwindow = [[-100, 0], [50, 0.8], [240, 1]]\n"
    )
    path = config(f"{text}[prepare.labels]\nliver = 1\ntumor = [2, 5]\n[plan]\nmargin = 3\n")
    flags = {"workers": 1, "all_series": True, "window": "-100:0,50:0.8,240:1", "labels": "liver=1,tumor=2+5"}
    assert jobs.specify("prepare", "o", config=path) == jobs.specify("prepare", tmp_path / "in", "o", **flags)
    other = jobs.specify("prepare", "i", "o", config=path, all_series=False)
    assert other == jobs.specify("prepare", "i", "o", **flags | {"all_series": False})
    assert jobs.specify("plan", "i", "o", config=path) == jobs.specify("plan", "i", "o", workers=1, margin=3)
    pairs = jobs.specify("register", "o", config=config("pairs = 'p.csv'"))
    assert pairs == jobs.specify("register", "o", pairs=tmp_path / "p.csv")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("spaceing = 1", "'spaceing' is not an option of prepare. Did you mean 'spacing'"),
        ("[prepare]\ntask = 'foot'", "key 'task': 'foot' is not a valid task"),
        ("task = abdomen", "not valid TOML.*line 1"),
        ("crop_to = 'a'\ncrop-to = 'b'", "one option"),
        ("[liver]\nworkers = 1", "Add a .prepare. table"),
        ("config = 'other.toml'", "not an option"),
        pytest.param("#" * 2**21, "larger than 1 MB", id="large"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_key(config, text, words):
    with pytest.raises(UsageError, match=f"project.toml.*{words}"):
        jobs.specify("prepare", "i", "o", config=config(text))


def test_the_written_config_repeats_the_run_and_holds_no_path(tmp_path, config, inline):
    write_cohort(tmp_path / "Mustermann")
    scan = min((tmp_path / "Mustermann/imagesTr").iterdir())
    path = config(f"input = '{scan}'\nout = 'out'\nspacing = [6, 6, 8]\nwindow = [-100, 240]\nall_series = true")
    assert CliRunner().invoke(app, ["prepare", "--config", str(path), "--no-all-series"]).exit_code == 0
    written, first = tmp_path / "out/config.toml", jobs.open_cohort(tmp_path / "out")
    assert "Mustermann" not in written.read_text() and not first.options["all_series"]
    again = jobs.prepare(tmp_path / "again", config=written, progress=False)
    assert again.options == first.options
    assert again[0].records["execution"]["output"]["digest"] == first[0].records["execution"]["output"]["digest"]
    assert jobs.specify("prepare", "i", "o", config=written).arguments["input"].endswith("/i")
    assert jobs.inspect(config=written, voxels=0, progress=False).cases[0]["case"] == first[0].name
