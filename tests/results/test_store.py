"""What a folder holds after several runs, and what `diff` makes of it."""

import json
import math
import platform
import shutil
from dataclasses import replace

import pytest

from harness.case import UsageError
from harness.cli.main import main
from harness.judge.verdict import Measure
from harness.results.diff import Diff
from harness.results.record import Record, Standing
from harness.results.run import Run, new_run_id
from harness.results.store import Store, read_results
from harness.results.symptoms import Symptom

AGREES = Record(id="a", outcome=Standing.AGREES, versions={"torch": "2.5"}, devices="some")
DIVERGES = replace(AGREES, outcome=Standing.DIVERGES)
OTHER = replace(AGREES, id="b")


def run(folder, *records, backend="gloo", **facts):
    store = Store(folder, Run(id=new_run_id(), backend=backend, **facts))
    for record in records:
        store.put(replace(record, backend=backend))
    return store


def held(folder):
    return [(r.id, r.outcome.value, *["left over"] * r.left_over) for r in read_results(folder)]


@pytest.fixture
def folders(tmp_path):
    return tmp_path / "before", tmp_path / "after"


def last_line(before, after):
    return list(Diff(read_results(before), read_results(after)).lines())[-1]


def test_a_record_comes_back_whole_whatever_its_id(tmp_path):
    record = replace(
        DIVERGES,
        id="../../" + "é/" * 300,
        measures=(Measure("loss", "", 1, math.inf, 0.0),),
        symptoms=(Symptom("loss", "training", ""),),
        backend="gloo",
    )
    store = run(tmp_path, record, checked=("net.py:f",))
    stamped = store.checkout.stamped(replace(record, run=store.run, host=platform.node()))
    assert read_results(tmp_path) == [stamped]
    assert len(list(store.folder.iterdir())) == 1


def test_folders_merge_and_a_failure_is_not_hidden(tmp_path):
    run(tmp_path / "1", DIVERGES)
    run(tmp_path / "2", AGREES, replace(AGREES, row="newest"))
    (tmp_path / "2" / ".cut.partial").write_text('{"format": 1, "id')
    outcomes = [(record.row, record.outcome.value) for record in read_results(tmp_path)]
    assert outcomes == [("", "diverges"), ("newest", "agrees")]


def test_a_test_that_agrees_does_not_hide_another_that_checked_the_same_case(tmp_path):
    store = run(tmp_path)
    store.put(DIVERGES, "test_first")
    store.put(AGREES, "test_second")
    assert held(tmp_path) == [("a", "diverges")]


def test_a_later_run_counts_alone_and_the_earlier_one_stays_whole(tmp_path):
    first = run(tmp_path, DIVERGES, OTHER)
    run(tmp_path, AGREES)
    assert held(tmp_path) == [("a", "agrees"), ("b", "agrees", "left over")]
    assert held(first.folder) == [("a", "diverges"), ("b", "agrees")]


def test_gloo_stands_beside_nccl(tmp_path):
    run(tmp_path, DIVERGES, backend="nccl")
    run(tmp_path, AGREES)
    assert held(tmp_path) == [("a", "agrees"), ("a", "diverges")]


@pytest.mark.parametrize("later", [OTHER, replace(AGREES, versions={"torch": "2.6"})])
def test_a_failure_is_not_cleared_by_a_run_of_something_else(folders, later):
    before, after = folders
    run(before, later)
    run(after, DIVERGES)
    run(after, later)
    assert last_line(before, after).startswith("REGRESSION: 1 newly diverges, 1 unchanged")
    assert last_line(after, after).startswith("no regression")


def test_a_shard_that_was_not_run_again_does_not_count_as_unchanged(folders):
    before, after = folders
    run(before, AGREES, shard="1/2")
    run(before, OTHER, shard="2/2")
    shutil.copytree(before, after)
    run(after, AGREES, shard="1/2")
    assert last_line(before, after) == "REGRESSION: 1 no longer runs, 1 unchanged"


def test_single_checks_gather_and_take_nothing_from_a_run(folders):
    before, after = folders
    run(before, AGREES)
    shutil.copytree(before, after)
    for repository in "12":
        run(after, OTHER, checked=(f"/{repository}/net.py:f",))
    assert last_line(before, after) == "no regression: 1 not run again, 2 new"


def test_a_run_that_ran_nothing_fails_twice_running(folders):
    for folder in folders:
        run(folder, Record(id="the run as a whole", outcome=Standing.FAILS))
    assert last_line(*folders) == "REGRESSION: 1 newly fails"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"format": 4}', "has format 4"),
        ('{"form', "no whole result"),
        ("[" * 5000, "no whole result"),
        (json.dumps(AGREES.to_json() | {"id": 1}), "id is no str"),
        (json.dumps(AGREES.to_json() | {"versions": {"torch": 2}}), "no string"),
        (json.dumps(AGREES.to_json() | {"symptoms": [["a", "b", "c", 1]]}), "no whole result"),
    ],
    ids=["newer", "cut", "nested", "id", "version", "cause"],
)
def test_a_damaged_file_is_named_and_the_rest_is_read(folders, capsys, text, problem):
    before, after = folders
    for folder in folders:
        run(folder, AGREES)
    (after / "bad.result.json").write_text(text)
    for words in (["diff", before, after], ["diff", after, before], ["report", after]):
        assert main(list(map(str, words))) == 2
        output = "".join(capsys.readouterr())
        assert "bad.result.json" in output
        assert problem in output
    assert last_line(before, after) == "INCOMPLETE: 1 cannot be read, 1 unchanged"
    assert '"outcome":"agrees"' in (after / "report.html").read_text()


def test_an_empty_folder_is_an_error(tmp_path):
    with pytest.raises(UsageError, match="no results"):
        read_results(tmp_path)
