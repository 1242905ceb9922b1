import re
from pathlib import Path

import pytest

from harness.case import UsageError
from harness.nightly.__main__ import main
from harness.nightly.rows import read_rows

ROOT = Path(__file__).parents[1]


def test_a_broken_row_stops_no_other_and_the_next_night_shows_what_changed(
    tmp_path, monkeypatch, capfd, write_wheel, borrowed_libraries
):
    own = write_wheel(tmp_path, "own", "1", {"own.pth": str(ROOT)})
    (tmp_path / "rows.toml").write_text(f"""
        format = 1
        [[row]]
        name = "broken"
        python = "/absent/python"
        install = []
        [[row]]
        name = "sound"
        install = ["--no-index {borrowed_libraries} {own}"]
        pytest = "-p harness.plugin"
    """)
    (tmp_path / "suites").mkdir()
    test = "import pytest\n@pytest.mark.dist\ndef test_it(): assert {}\n"
    monkeypatch.chdir(tmp_path)

    def night(holds, *words):
        (tmp_path / "suites" / "test_it.py").write_text(test.format(holds))
        return main(["--file", "rows.toml", *words]), capfd.readouterr().out

    status, output = night("True")
    assert status == 1
    assert "row broken: FAILED\nrow sound: passed" in output
    assert "/absent/python" in Path(re.search("report: (.*)", output)[1]).read_text()

    assert night("True", "--rows", "sound")[0] == 0
    status, output = night("False", "--rows", "sound")
    assert status == 1
    assert "since the night before =====\nnewly fails (1):\n  suites/test_it.py::test_it" in output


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
