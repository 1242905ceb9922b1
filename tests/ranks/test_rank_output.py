"""Of a flood, the head and the tail are kept, and the call decides how it ends."""

import sys

import pytest
from torch.multiprocessing import ProcessRaisedException

from harness.ranks import RanksTimedOut, run_on_ranks, settings

LIMIT = 1000


@pytest.fixture(autouse=True)
def small_limit():
    with settings.overridden(backend="gloo", fresh=False, timeout=120, output_limit=LIMIT):
        yield


def counts(dist_env, lines):
    for number in range(lines):
        print(f"{number:09}")
    return lines


def labelled(numbers):
    return [f"[rank 0] {number:09}" for number in numbers]


def test_a_flood_passes_and_the_next_call_has_the_whole_limit(capsys):
    assert run_on_ranks(counts, 20_000, world_size=1) == [20_000]
    gap = "[rank 0] ... 199,000 bytes of stdout are left out ..."
    expected = [*labelled(range(50)), gap, *labelled(range(19_950, 20_000))]
    assert capsys.readouterr().out.splitlines() == expected
    run_on_ranks(counts, 100, world_size=1)
    assert capsys.readouterr().out.splitlines() == labelled(range(100))


def floods_and_raises(dist_env):
    counts(dist_env, 1000)
    print("the clue", file=sys.stderr)
    counts(dist_env, 1000)
    raise ValueError("planted")


def test_a_flood_hides_neither_an_error_nor_the_other_stream(capsys):
    with pytest.raises(ProcessRaisedException, match="raised ValueError: planted"):
        run_on_ranks(floods_and_raises, world_size=1)
    assert "[rank 0] the clue" in capsys.readouterr().err


def never_ends_its_line(dist_env):
    while True:
        print("x" * 10_000, end="")


def test_an_endless_flood_is_a_hang(capsys):
    with pytest.raises(RanksTimedOut, match="in never_ends_its_line"):
        run_on_ranks(never_ends_its_line, world_size=1, timeout=0.5)
    assert len(capsys.readouterr().out) < 10 * LIMIT
