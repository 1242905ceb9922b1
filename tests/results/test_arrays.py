"""A case that the matrix dropped is no regression, and a case that was lost still is."""

import pytest

from harness.results.arrays import write_arrays
from harness.results.diff import Diff
from harness.results.record import Record, Standing
from harness.results.run import Run, new_run_id
from harness.results.store import Store, read_results


def night(folder, ran, held=None, tier="full"):
    store = Store(folder, Run(id=new_run_id(), backend="gloo"))
    for name in ran:
        case = {"model": "mine" if name.isupper() else "gpt2", "engine": "ddp"}
        store.put(Record(id=name, outcome=Standing.AGREES, case=case, devices="some"))
    if tier:
        write_arrays(store.folder, tier, held or ran)
    return read_results(folder)


@pytest.mark.parametrize("tier", ["full", None])
def test_a_case_that_the_tier_no_longer_holds(tmp_path, tier):
    diff = Diff(night(tmp_path / "a", "abc", tier=tier), night(tmp_path / "b", "abd"))
    assert not diff.has_regression
    assert next(diff.lines()).startswith("matrix: shardcheck's own choice of cases changed")
    assert "1 no longer in the matrix" in list(diff.lines())[-1]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param({"ran": "abc"}, {"ran": "abd", "held": "abcd"}, id="deselected"),
        pytest.param({"ran": "abc"}, {"ran": "ab", "tier": "smoke"}, id="a smaller tier"),
        pytest.param({"ran": "abc", "tier": None}, {"ran": "a"}, id="far fewer"),
        pytest.param({"ran": "abC"}, {"ran": "abd"}, id="a model is gone"),
        pytest.param({"ran": "abc", "held": "ab"}, {"ran": "ab"}, id="a user's own check"),
        pytest.param({"ran": "abc"}, {"ran": "abd", "tier": None}, id="no list of cases"),
    ],
)
def test_a_lost_case(tmp_path, before, after):
    assert Diff(night(tmp_path / "a", **before), night(tmp_path / "b", **after)).has_regression
