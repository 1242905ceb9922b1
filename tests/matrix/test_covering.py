import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from components_to_test.registry import non_distributed_component_funcs
from harness.case import CHECKS
from harness.cli.check import case_from_words
from harness.engines.catalog import engine_class, engine_names
from harness.matrix.covering import Space, cover, fewest
from harness.matrix.tiers import cases_of, modes_of
from harness.workload.traits import traits_of


def combinations_in(rows, strength):
    return {group for row in rows for group in itertools.combinations(row.items(), strength)}


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(sizes=st.lists(st.integers(2, 4), min_size=3, max_size=5), strength=st.integers(2, 3))
def test_every_accepted_combination_is_covered_by_accepted_rows(sizes, strength):
    axes = {f"a{index}": range(size) for index, size in enumerate(sizes)}

    def refusal(row):
        if row["a0"] == 1 and row["a1"] != 1:
            return "a0 needs a1"
        return "a1 needs a2" if row["a1"] == 1 and row["a2"] != 1 else None

    groups = list(itertools.combinations(axes, strength))
    rows = cover(Space(axes, refusal), groups, seed="", masks={})
    every = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    accepted = [row for row in every if refusal(row) is None]
    assert all(row in accepted for row in rows)
    assert combinations_in(rows, strength) == combinations_in(accepted, strength)
    assert rows == cover(Space(axes, refusal), groups, seed="", masks={})


def test_the_fewest_rows_show_every_value_outside_masked_rows():
    rows = [dict(zip("abm", row, strict=True)) for row in ("11x", "00-", "01-", "11-")]
    assert fewest(rows, "abm", {"m": "x"}) == [rows[0], rows[1], rows[3]]


def test_a_masked_row_covers_nothing_but_its_mask():
    axes = {"a": (0, 1), "b": (0, 1, 2), "clip": (None, 1.0)}
    pairs = itertools.combinations(axes, 2)
    rows = cover(Space(axes, lambda row: None), pairs, seed="", masks={"clip": 1.0})
    assert len({(row["a"], row["b"]) for row in rows if row["clip"] is None}) == 6
    assert {row["b"] for row in rows if row["clip"]} == {0, 1, 2}


@pytest.fixture(scope="module")
def models():
    return {name: traits_of(name) for name in non_distributed_component_funcs.names()}


@pytest.mark.parametrize("name", engine_names())
def test_the_smoke_tier_has_every_mode_under_each_check_and_the_loose_judge(name, models):
    engine = engine_class(name)
    cases = cases_of(engine, models, "smoke")
    assert cases
    for mode in modes_of(engine, models):
        own = [case for case in cases if mode.options.items() <= case.options.items()]
        assert {case.check for case in own if case.judge == "calibrated"} == set(CHECKS)
        assert [case.judge for case in own].count("loose") == 1


def test_the_smoke_tier_trains_every_model(models):
    tiers = (cases_of(engine_class(name), models, "smoke") for name in engine_names())
    assert {case.model for cases in tiers for case in cases} == set(models)


@pytest.mark.parametrize("name", engine_names())
def test_the_full_tier_has_every_pair_that_a_random_walk_reaches(name, models):
    engine = engine_class(name)
    cases = cases_of(engine, models, "full")
    assert len({case.id for case in cases}) == len(cases)
    values_run = {pair for case in cases for pair in engine.options_of(case).items()}
    assert values_run >= {(axis, v) for axis, values in engine.axes.items() for v in values}

    draw = random.Random(0)
    for mode in modes_of(engine, models):
        axes = mode.axes
        own = [case for case in cases if mode.options.items() <= case.options.items()]
        facts = [vars(case) | engine.options_of(case) for case in own]
        covered = combinations_in([{axis: row[axis] for axis in axes} for row in facts], 2)
        space = mode.sound(mode.space({}))
        row, reached = space.first(), []
        for _ in range(1000):
            moved = row | {axis: draw.choice(axes[axis]) for axis in draw.sample(list(axes), 3)}
            if space.refusal(moved) is None:
                reached.append(row := moved)
        sharded = [row for row in reached if row["world_size"] > 1]
        assert combinations_in(sharded, 2) - covered == set()


@pytest.mark.parametrize("name", engine_names())
def test_a_cases_command_gives_the_same_case(name, models):
    for case in cases_of(engine_class(name), models, "smoke"):
        assert case_from_words(case.command.split()[2:]) == case
