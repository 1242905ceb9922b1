"""Files that the first release wrote, or read."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

from harness.case import Case
from harness.ledger.files import read_ledgers
from harness.nightly.rows import read_rows
from harness.results.diff import Diff
from harness.results.run import Run, new_run_id
from harness.results.store import Store, read_results

FOLDER = Path(__file__).with_name("format_1")


def test_results_open_whole():
    stored = [json.loads(file.read_bytes()) for file in FOLDER.glob("*.result.json")]
    read = {r.id: json.loads(json.dumps(r.to_json())) for r in read_results(FOLDER)}
    assert len(read) == len(stored) == 8
    for old in stored:
        assert old.pop("format") == 1
        assert {key: read[old["id"]][key] for key in old} == old


def test_a_file_that_was_named_by_its_absolute_path_is_still_matched():
    (old,) = (record for record in read_results(FOLDER) if "net.py" in record.id)
    case = Case(**old.case)
    new = replace(old, id=case.id, typed_id=case.typed_id)
    assert list(Diff([old], [new]).lines()) == ["no regression: 1 unchanged"]


def test_a_later_run_succeeds_them_on_their_own_backend_only(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "used")
    new = replace(read_results(FOLDER)[0], id="new")
    for backend, left_over in (("nccl", 0), ("gloo", 7)):
        Store(folder, Run(id=new_run_id(), backend=backend)).put(replace(new, backend=backend))
        assert sum(record.left_over for record in read_results(folder)) == left_over


def test_a_ledger_opens():
    ids = [bug.id for bug in read_ledgers([FOLDER / "ledger.toml"])]
    assert ids == ["ddp-static-graph-no-sync-crash", "zero-redundancy-keeps-old-state"]


def test_the_nightly_rows_open(tmp_path, monkeypatch):
    (tmp_path / "suites").mkdir()
    monkeypatch.chdir(tmp_path)
    rows = read_rows(FOLDER / "nightly.toml")
    assert [row.name for row in rows] == ["stock-colossalai", "pinned", "newest"]
    assert rows[0].tests == (
        "suites",
        "-m",
        "dist",
        "--dist-accept-skip=not in these releases",
    )
