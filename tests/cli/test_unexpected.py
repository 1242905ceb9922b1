"""A fault of our own is told in a line or two, and never as a traceback."""

import re
import traceback

import pytest

from harness.results.store import read_results
from harness.run.rank_errors import without_our_frames
from harness.unexpected import described


@pytest.mark.parametrize("broken", ["run", "add_arguments"])
def test_a_command_that_breaks_says_where_and_exits_125(shardcheck, monkeypatch, broken):
    monkeypatch.setattr(f"harness.cli.diff.{broken}", read_results)
    status, output = shardcheck("diff a b")
    assert status == 125
    what, whose = output.splitlines()
    place = r"\(at harness/results/store.py:\d+\)"
    assert re.fullmatch(f"shardcheck diff failed: AttributeError: .*expanduser' {place}", what)
    assert "a fault of shardcheck" in whose


def test_an_exception_that_never_passed_through_our_code_has_no_place():
    assert described(MemoryError()) == "MemoryError"


def test_of_a_ranks_traceback_only_the_users_frames_stay():
    with pytest.raises(AttributeError) as caught:
        read_results(None)
    mixed, ours = (
        "".join(traceback.format_exception(caught.type, caught.value, frames))
        for frames in (caught.tb, caught.tb.tb_next)
    )
    assert __file__ in without_our_frames(mixed)
    assert "store.py" not in without_our_frames(mixed)
    assert without_our_frames(ours).strip() == described(caught.value)
