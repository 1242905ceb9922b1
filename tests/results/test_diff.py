from dataclasses import replace

import pytest

from harness.judge.verdict import Measure
from harness.results.diff import Diff
from harness.results.record import RAN_WITHOUT, REST_AGREES, Record, Standing
from harness.results.run import Run
from harness.results.symptoms import Symptom


def measures(share):
    return tuple(Measure("gradient", name, step, share * 2, 2) for name in "abc" for step in (1, 2))


AGREES = Record(
    id="a case",
    outcome=Standing.AGREES,
    command="shardcheck check 'my model.py:f' --engine deepspeed",
    versions={"deepspeed": "0.17.5", "torch": "2.13.0+cpu"},
    devices="gloo on CPU",
    measures=measures(0.1),
)
DIVERGES = replace(AGREES, outcome=Standing.DIVERGES, findings=("gradient",))
KNOWN = replace(DIVERGES, known="a bug")
SKIPPED = replace(AGREES, outcome=Standing.SKIPPED, message="not installed")
PARTLY_DIVERGES = replace(DIVERGES, message=f"{RAN_WITHOUT} not in these releases: it 1.0 lacks a")
PARTLY_AGREES = replace(SKIPPED, message=f"not in these releases: it 1.1 lacks a; {REST_AGREES}")
LESS_AGREES = replace(SKIPPED, message=PARTLY_AGREES.message.replace("lacks a", "lacks a, b"))


@pytest.mark.parametrize(
    ("before", "after", "kind", "regression"),
    [
        (AGREES, AGREES, None, False),
        (AGREES, DIVERGES, "newly diverges", True),
        (AGREES, KNOWN, "newly diverges", True),
        (None, DIVERGES, "newly diverges", True),
        (SKIPPED, DIVERGES, "newly diverges", True),
        (KNOWN, DIVERGES, "newly diverges", True),
        (DIVERGES, replace(DIVERGES, findings=("gradient", "loss")), "newly diverges", True),
        (AGREES, replace(AGREES, outcome=Standing.CRASHES), "newly fails", True),
        (AGREES, replace(AGREES, outcome=Standing.CANNOT_JUDGE), "newly fails", True),
        (AGREES, None, "no longer runs", True),
        (AGREES, SKIPPED, "no longer runs", True),
        (KNOWN, replace(AGREES, outcome=Standing.UNFINISHED), "no longer runs", True),
        (DIVERGES, AGREES, "fixed", False),
        (PARTLY_DIVERGES, PARTLY_AGREES, "fixed", False),
        (DIVERGES, PARTLY_AGREES, "no longer runs", True),
        (PARTLY_DIVERGES, LESS_AGREES, "no longer runs", True),
        (PARTLY_DIVERGES, SKIPPED, "no longer runs", True),
        (AGREES, replace(AGREES, measures=measures(0.4)), "drifted", False),
        (AGREES, replace(AGREES, measures=measures(0.12)), None, False),
        (DIVERGES, DIVERGES, None, False),
        (DIVERGES, KNOWN, None, False),
        (None, KNOWN, None, False),
        (None, AGREES, None, False),
        (SKIPPED, SKIPPED, None, False),
    ],
)
def test_each_change(before, after, kind, regression):
    diff = Diff([before] if before else [], [after] if after else [])
    assert [change.kind.value for change in diff.changes] == ([kind] if kind else [])
    assert diff.has_regression == regression


def test_a_new_divergence_comes_with_the_command_that_bisects_it():
    newer = replace(DIVERGES, versions=AGREES.versions | {"deepspeed": "0.18.2"})
    command = (
        "shardcheck bisect --releases deepspeed --good 0.17.5 --bad 0.18.2 "
        "-- 'my model.py:f' --engine deepspeed"
    )
    assert command in "\n".join(Diff([AGREES], [newer]).lines())
    assert command in "\n".join(Diff([], [AGREES, replace(newer, row="newest")]).lines())
    good, bad = replace(AGREES, commit="a" * 40), replace(DIVERGES, commit="b" * 40)
    assert f"--repo . --good {'a' * 12} --bad {'b' * 12} --" in "\n".join(
        Diff([good], [bad]).lines()
    )
    changed = replace(bad, commit=good.commit, uncommitted=True)
    assert "the later run had uncommitted changes" in "\n".join(Diff([good], [changed]).lines())


def test_a_failed_test_is_summed_up_by_its_assertion():
    message = "def test():\nE   AssertionError: assert 2 == 3\nE    +  where 2 = f()\n\ntest.py:2"
    failed = replace(AGREES, outcome=Standing.FAILS, message=message)
    assert "fails: AssertionError: assert 2 == 3" in "\n".join(Diff([AGREES], [failed]).lines())


def test_a_case_is_matched_across_backends_but_first_within_its_own():
    gloo, nccl = (replace(AGREES, backend=name, devices=name) for name in ("gloo", "nccl"))
    assert list(Diff([gloo], [nccl]).lines()) == [
        "ranks: gloo -> nccl",
        "no regression: 1 unchanged",
    ]
    (lost,) = Diff([nccl, gloo], [gloo]).changes
    assert (lost.kind.value, lost.name) == ("no longer runs", "a case on nccl")


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"measures": measures(2000)}, "fails worse", "gradient at step 1 was off by"),
        ({"measures": (*measures(4), Measure("loss", "", 3, 1, 0))}, "fails worse", "was right"),
        ({"outcome": Standing.CRASHES}, "fails worse", "before: diverges; now: crashes"),
        ({"doubts": ("never compared: update",)}, "fails worse", "no longer checked"),
        ({"measures": measures(2)}, "fails less", "and is off by"),
        ({"measures": measures(4.1)}, "no regression", "1 as the ledger says"),
    ],
)
def test_a_known_failure_that_changed_is_reported(change, kind, words):
    before = replace(KNOWN, measures=measures(4), run=Run(id="one"))
    diff = Diff([before], [replace(before, **change, run=Run(id="two"))])
    text = "\n".join(diff.lines())
    assert text.startswith(kind)
    assert words in text
    assert diff.has_regression is (kind == "fails worse")


@pytest.mark.parametrize(
    ("field", "old", "alike", "other"),
    [
        ("symptoms", *([Symptom("gradient", "training", f"{f}x")] for f in (0.5, 0.501, 1.5))),
        ("message", "rank 0 raised KeyError: 3", "rank 1 raised KeyError: 4", "killed by SIGSEGV"),
    ],
)
def test_a_failure_of_the_same_size_and_another_kind_is_a_regression(field, old, alike, other):
    outcome = Standing.CRASHES if field == "message" else Standing.DIVERGES
    before = replace(KNOWN, outcome=outcome, run=Run(id="one"), **{field: old})
    for now, is_regression in ((alike, False), (other, True)):
        after = replace(before, run=Run(id="two"), **{field: now})
        assert Diff([before], [after]).has_regression is is_regression
