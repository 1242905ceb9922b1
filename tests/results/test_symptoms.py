"""Causes in stored results: as data since format 3, and in words only before."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from harness.causes import Cause, free_text
from harness.causes.gradients import (
    constant_factor,
    divided_too_often,
    not_clipped,
    shard_boundary,
    summed_not_averaged,
)
from harness.causes.updates import overflow_not_skipped, planted_value
from harness.causes.values import inexact_value
from harness.judge.verdict import Finding
from harness.results.diff import Diff
from harness.results.record import Record, Standing
from harness.results.run import Run, new_run_id
from harness.results.store import Store, read_results
from harness.results.symptoms import Symptom, shows_all

# Written by `check` and by `assert_agrees` in the last release of format 2.
FORMAT_2 = Path(__file__).with_name("format_2")


def skipped(value):
    return overflow_not_skipped(planted_value(value, "w", rank=0, micro_batch=1))


def stored(folder, record):
    Store(folder, Run(id=new_run_id())).put(record)
    return read_results(folder)


def diverging(cause, **fields):
    finding = Finding(1, "training", "gradient", ("w",), (0,), 2.0, 1.0, cause)
    return Record(id="a", outcome=Standing.DIVERGES, **fields).with_findings([finding])


@pytest.mark.parametrize(
    ("before", "after", "is_alike"),
    [
        (constant_factor(1.5), constant_factor(1.52), True),
        (constant_factor(1.5), constant_factor(1.9), False),
        (constant_factor(1.5), not_clipped(1.5), False),
        (constant_factor(1.5), None, False),
        (None, None, True),
        (constant_factor(1.5), Cause("constant_factor", (("factor", 1.5), ("later", 1))), True),
        (shard_boundary("w", 8, (7,)), shard_boundary("w", 8, (6, 7)), False),
        (shard_boundary("w", 8, (7,)), shard_boundary("b", 8, (7,)), False),
        (skipped(math.nan), skipped(math.nan), True),
        (skipped(math.inf), skipped(-math.inf), False),
        (free_text("off by 0.50"), free_text("off by 0.51"), True),
        (free_text("off by 0.50"), free_text("short by 0.50"), False),
    ],
)
def test_stored_causes_are_compared_by_kind_and_numbers(tmp_path, before, after, is_alike):
    sides = []
    for side, cause in (("before", before), ("after", after)):
        words = f"as worded {side}" if cause else ""
        symptoms = (Symptom("gradient", "training", words, cause),)
        record = Record(id="a", outcome=Standing.DIVERGES, symptoms=symptoms)
        sides.append(stored(tmp_path / side, record))
    assert Diff(*sides).has_regression is not is_alike


def test_a_cause_comes_back_whole_from_strict_json(tmp_path):
    (record,) = stored(tmp_path, diverging(skipped(-math.inf)))
    assert record.symptoms == (Symptom.of("gradient", "training", skipped(-math.inf)),)
    (file,) = tmp_path.rglob("*.result.json")
    assert json.loads(file.read_text(), parse_constant=pytest.fail)["format"] == 3


def test_a_kind_that_this_release_lacks_is_shown_in_its_stored_words(tmp_path):
    symptom = Symptom("gradient", "training", "its own words", Cause("of_a_later_release"))
    (record,) = stored(tmp_path, Record(id="a", outcome=Standing.DIVERGES, symptoms=(symptom,)))
    assert str(record.symptoms[0]) == "gradient (training), its own words"
    assert shows_all(record.symptoms, [symptom])


@pytest.mark.parametrize("field", ["command", "message"])
def test_a_secret_in_a_cause_is_masked(tmp_path, field):
    cause = overflow_not_skipped(inexact_value("'madeUp1234'", expected="None"))
    stored(tmp_path, diverging(cause, **{field: "train.py --hub-token madeUp1234"}))
    (file,) = tmp_path.rglob("*.result.json")
    assert "madeUp1234" not in file.read_text()
    assert "'%masked-HUB_TOKEN%'" in file.read_text()


def test_format_2_opens_whole():
    files = [json.loads(file.read_bytes()) for file in FORMAT_2.glob("*.result.json")]
    read = {r.id: json.loads(json.dumps(r.to_json())) for r in read_results(FORMAT_2)}
    assert len(read) == len(files) == 2
    for old in files:
        new = read[old["id"]]
        assert old.pop("format") == 2
        assert new["symptoms"] == [[*symptom, None] for symptom in old.pop("symptoms")]
        for old_fault, new_fault in zip(old.pop("faults"), new["faults"], strict=True):
            assert old_fault.items() <= new_fault.items()
        assert {key: new[key] for key in old} == old


@pytest.mark.parametrize(
    ("quantity", "same", "other"),
    [
        ("gradient", divided_too_often(2), divided_too_often(4)),
        ("output", summed_not_averaged(2.01), not_clipped(2.0)),
    ],
)
def test_format_2_is_compared_with_a_new_result_by_its_words(tmp_path, quantity, same, other):
    (old,) = (record for record in read_results(FORMAT_2) if quantity in record.findings)
    for cause, has_regression in ((same, False), (other, True)):
        symptoms = (Symptom.of(quantity, old.symptoms[0].situation, cause),)
        new = stored(tmp_path / str(has_regression), replace(old, symptoms=symptoms))
        assert Diff([old], new).has_regression is has_regression


def test_faults_that_were_only_printed_are_read_from_the_message(tmp_path):
    (whole,) = (record for record in read_results(FORMAT_2) if record.faults)
    for file in shutil.copytree(FORMAT_2, tmp_path / "early").iterdir():
        early = json.loads(file.read_bytes())
        del early["faults"], early["first_module"]
        file.write_text(json.dumps(early))
    assert whole in read_results(tmp_path / "early")


def test_only_format_1_says_nothing_of_its_doubts(tmp_path):
    for folder, has_regression in ((FORMAT_2.with_name("format_1"), False), (FORMAT_2, True)):
        (old,) = (r for r in read_results(folder) if r.id.startswith("overflow-colossalai-zero"))
        new = stored(tmp_path / folder.name, replace(old, doubts=("never compared: loss",)))
        assert Diff([old], new).has_regression is has_regression
