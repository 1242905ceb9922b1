import re
from pathlib import Path

import pytest

from harness.case import UsageError
from harness.cli.main import main
from harness.nightly.rows import read_rows

ROOT = Path(__file__).parents[1]


@pytest.fixture
def night(tmp_path, monkeypatch, capfd):
    (tmp_path / "suites").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv(
        "PIP_NO_DEPS", "1"
    )  # a new environment's own setuptools is too old for torch

    def run(holds, *words):
        test = f"import os, pytest\n@pytest.mark.dist\ndef test_it(): assert {holds}\n"
        (tmp_path / "suites" / "test_it.py").write_text(test)
        return main(["nightly", *words]), capfd.readouterr().out

    return run


def test_a_broken_row_stops_no_other_and_a_row_is_lent_shardcheck(night, borrowed_libraries):
    Path("nightly.toml").write_text(f"""
        format = 1
        [[row]]
        name = "broken"
        python = "/absent/python"
        install = []
        [[row]]
        name = "sound"
        install = ["{borrowed_libraries}"]
    """)
    Path("test_not_of_format_1.py").write_text("def test_it(): assert False")
    status, output = night("True")
    assert status == 1
    assert "row broken: FAILED\nrow sound: passed" in output
    assert "/absent/python" in Path(re.search("report: (.*)", output)[1]).read_text()


@pytest.mark.usefixtures("warm_start")
def test_a_night_that_was_cut_off_is_no_baseline(night):
    Path("nightly.toml").write_text('format = 2\n[[row]]\nname = "here"')
    assert night("True")[0] == 0
    assert night("os._exit(1)")[0] == 1  # as pytest-timeout ends a run
    status, output = night("False")
    assert status == 1
    assert "since the night before =====\nnewly fails (1):\n  suites/test_it.py::test_it" in output


def test_a_row_names_its_tests_its_models_and_our_suites(tmp_path):
    (tmp_path / "rows.toml").write_text("""
        format = 2
        [[row]]
        name = "models"
        tests = []
        models = ["my models.py"]
        [[row]]
        name = "all"
        tests = ["tests"]
        pytest = "--own-flag"
        suites = "-k 'fsdp2 or ddp'"
    """)
    assert [(row.tests, row.suites) for row in read_rows(tmp_path / "rows.toml")] == [
        (None, ("--dist-models=my models.py", "--dist-models-only")),
        (("tests", "--own-flag"), ("-k", "fsdp2 or ddp")),
    ]


def test_a_key_outside_the_rows_is_refused_except_in_format_1(tmp_path):
    rows = 'python = "python3"\n[[row]]\nname = "a"\ninstall = []'
    (file := tmp_path / "rows.toml").write_text(f"format = 1\n{rows}")
    assert [row.name for row in read_rows(file)] == ["a"]
    file.write_text(f"format = 2\n{rows}")
    with pytest.raises(UsageError, match="python stands outside"):
        read_rows(file)


def test_the_projects_rows():
    names = [row.name for row in read_rows(ROOT / "ci" / "nightly.toml")]
    assert names == ["stock-colossalai", "pinned", "newest"]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ('name = "../a"\ninstall = []', "row 1: it needs a name"),
        ('name = "a"\ninstal = []', "unknown key 'instal'"),
        ('name = "a"\ninstall = "torch"', "a list of strings"),
        ('name = "a"\ninstall = []\n[[row]]\nname = "a"\ninstall = []', "row 2: an earlier row"),
        ("name = a", "line 3"),
    ],
)
def test_a_mistake_in_the_rows_is_named(tmp_path, row, problem):
    (tmp_path / "rows.toml").write_text(f"format = 1\n[[row]]\n{row}")
    with pytest.raises(UsageError, match=problem):
        read_rows(tmp_path / "rows.toml")
