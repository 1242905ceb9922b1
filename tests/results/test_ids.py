"""The ids of cases that name files."""

from pathlib import Path

import pytest

from harness.case import Case, EngineConfig
from harness.results.diff import Diff
from harness.results.record import Record, Standing


@pytest.fixture(autouse=True)
def two_checkouts(tmp_path, monkeypatch):
    for name in ("mine", "yours"):
        (tmp_path / name / ".git").mkdir(parents=True)
        (tmp_path / name / "nets" / "tiny").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "mine")


def case(model="simple_net", config=None):
    return Case(model=model, engine="ddp", engine_config=config and EngineConfig(path=config))


@pytest.mark.parametrize("form", ["{}/net.py:f", "hf:{}"])
def test_a_model_has_one_id_from_anywhere_and_in_any_checkout(tmp_path, monkeypatch, form):
    places = ["./nets/tiny", Path("nets/tiny").absolute(), "../yours/nets/tiny"]
    ids = {case(form.format(place)).id for place in places}
    monkeypatch.chdir("nets")
    ids.add(case(form.format("tiny")).id)
    assert ids == {f"numerics-ddp-{form.format('nets/tiny')}-fp32-ranks:2"}


def test_configs_of_one_name_in_different_places_have_different_ids(tmp_path, monkeypatch):
    ids = []
    for place in ("mine/a/conf", "mine/b/conf", "a/conf", "b/conf"):
        (tmp_path / place).mkdir(parents=True)
        monkeypatch.chdir(tmp_path / place)
        ids.append(case(config="ds.json").id)
        assert case(config=f"{tmp_path}/{place}/ds.json").id == ids[-1]
    assert len(set(ids)) == 4


def test_files_in_no_repository_are_matched_as_they_were_typed():
    sides = [
        [Record(id=each.id, typed_id=each.typed_id, outcome=Standing.AGREES, devices="some")]
        for each in (case(f"/{machine}/nets/net.py:f") for machine in ("mine", "yours"))
    ]
    assert list(Diff(*sides).lines()) == ["no regression: 1 unchanged"]
