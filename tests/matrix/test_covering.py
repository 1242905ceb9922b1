import functools
import itertools
import random
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from components_to_test import TRIED_SINGLY
from harness.case import CHECKS, Case, spell
from harness.cli.check import case_of, parse
from harness.engines.catalog import BUILT_IN, engine_class, engine_names
from harness.ledger.bugs import concerning
from harness.matrix.arrays import SLOW_AXES
from harness.matrix.cheapening import cost_of
from harness.matrix.covering import cover, fewest
from harness.matrix.isolated import SLOW_FEATURES
from harness.matrix.mode import Avoid, modes_of
from harness.matrix.page import page
from harness.matrix.reasons import Purpose
from harness.matrix.space import Space
from harness.matrix.tiers import cases_of
from harness.run.records import command_for
from harness.workload.probing import traits_of

TRANSFORMERS = ("albert", "beit", "bert", "gpt2", "llama")
# Written out, so that an adapter which forgets to declare one of its modes fails.
SHARDING = {
    "fsdp": [{"sharding_strategy": s} for s in ("full_shard", "shard_grad_op", "hybrid_shard")]
    + [{"hybrid_zero2": True}],
    "fsdp2": [{"parallelism": name} for name in ("fsdp", "hsdp", "tp", "pp")]
    + [{"reshard_after_forward": False}],
    "colossalai-fsdp": [{"sharding_strategy": name} for name in ("full_shard", "shard_grad_op")],
    "colossalai-zero": [{"stage": 1}, {"stage": 2}],
    "colossalai-gemini": [{"shard_param_frac": 0.0}, {"placement_policy": "auto"}],
    "colossalai-legacy": [{"shard_strategy": "tensor"}, {"shard_param": False}],
    "colossalai-hybrid": [{"zero": True, "zero_stage": stage} for stage in (1, 2)],
    "deepspeed": [{"stage": stage} for stage in range(4)] + [{"pipeline": True}],
    "lightning": [{"strategy": name} for name in ("ddp", "model_parallel", "gemini")],
}


def covering_rows(space, groups, **settings):
    return [row for row, _ in cover(space, groups, **settings)]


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
    rows = covering_rows(Space(axes, refusal), groups, seed="", masks={})
    every = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    accepted = [row for row in every if refusal(row) is None]
    assert all(row in accepted for row in rows)
    assert combinations_in(rows, strength) == combinations_in(accepted, strength)
    assert rows == covering_rows(Space(axes, refusal), groups, seed="", masks={})


@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(seed=st.text(max_size=3), sizes=st.lists(st.integers(2, 4), min_size=2, max_size=4))
def test_cheapening_loses_no_pair_and_takes_no_refused_row(seed, sizes):
    axes = {"clip": (None, 1.0), **{f"a{index}": range(size) for index, size in enumerate(sizes)}}
    costs = {axis: {value: 1.0 + value for value in axes[axis]} for axis in ("a0", "a1")}
    space = Space(axes, lambda row: "too cheap" if row["a0"] == row["a1"] == 0 else None)
    pairs = list(itertools.combinations(axes, 2))
    plain, cheap = (
        covering_rows(space, pairs, seed=seed, masks={"clip": 1.0}, costs=used)
        for used in (None, costs)
    )
    assert not any(map(space.refusal, cheap))
    assert combinations_in(cheap, 2) == combinations_in(plain, 2)
    unclipped = [[row for row in rows if row["clip"] is None] for rows in (cheap, plain)]
    assert combinations_in(unclipped[0], 2) == combinations_in(unclipped[1], 2)


def test_slow_values_are_kept_apart():
    axes = {"model": range(6), "ranks": (1, 3), "check": (1, 3)}
    costs = {"model": {m: 10 if m else 1 for m in range(6)}, "ranks": {1: 1, 3: 3}}
    costs["check"] = costs["ranks"]
    pairs = itertools.combinations(axes, 2)
    rows = covering_rows(Space(axes, lambda row: None), pairs, seed="", masks={}, costs=costs)
    # Five slow models with each slow value alone, and the quick one with both and with neither.
    assert sum(cost_of(row, costs) for row in rows) <= 5 * 60 + 100 + 6


def test_an_option_that_needs_a_masking_value_meets_the_others_under_it():
    axes = {"a": (0, 1, 2), "clip_with": (0, 1), "clip": (None, 1.0)}
    space = Space(axes, lambda row: "no clip" if row["clip_with"] and not row["clip"] else None)
    rows = covering_rows(space, itertools.combinations(axes, 2), seed="", masks={"clip": 1.0})
    assert {row["a"] for row in rows if row["clip_with"]} == {0, 1, 2}


def test_the_fewest_rows_show_every_value_outside_masked_rows():
    rows = [dict(zip("abm", row, strict=True)) for row in ("11x", "00-", "01-", "11-")]
    assert fewest(rows, "abm", {"m": "x"}) == [rows[0], rows[1], rows[3]]


def test_a_masked_row_covers_nothing_but_its_mask():
    axes = {"a": (0, 1), "b": (0, 1, 2), "clip": (None, 1.0)}
    pairs = itertools.combinations(axes, 2)
    rows = covering_rows(Space(axes, lambda row: None), pairs, seed="", masks={"clip": 1.0})
    assert len({(row["a"], row["b"]) for row in rows if row["clip"] is None}) == 6
    assert {row["b"] for row in rows if row["clip"]} == {0, 1, 2}


def test_each_row_names_the_goals_that_it_is_the_first_to_cover():
    axes = {"a": (0, 1, 2), "b": (0, 1, 2), "c": (0, 1)}
    rows = [{"a": 0, "b": 0, "c": 0}]
    space, pairs = Space(axes, lambda row: None), list(itertools.combinations(axes, 2))
    added = cover(space, pairs, seed="", masks={}, given=rows, costs={"a": {0: 1.0, 2: 3.0}})
    for row, new_goals in added:
        new_pairs = combinations_in([row], 2) - combinations_in(rows, 2)
        assert new_pairs
        assert new_goals == set(map(frozenset, new_pairs))
        rows.append(row)
    assert len(combinations_in(rows, 2)) == 9 + 6 + 6


@pytest.mark.parametrize("name", engine_names())
def test_the_smoke_tier_has_every_mode_under_each_check_and_the_loose_judge(name, models, cases_in):
    engine = engine_class(name)
    cases = cases_in(name, "smoke")
    assert cases
    for options in (*(mode.options for mode in modes_of(engine, models)), *SHARDING.get(name, ())):
        in_mode = [case for case in cases if options.items() <= engine.options_of(case).items()]
        assert {case.check for case in in_mode if case.judge == "calibrated"} == set(CHECKS), (
            options
        )
        assert any(case.judge == "loose" for case in in_mode), options
        if any(case.precision == "fp16" for case in in_mode):
            assert ("overflow", "fp16") in {(case.check, case.precision) for case in in_mode}, (
                options
            )


def test_a_users_model_is_in_the_smoke_tier_of_every_mode(models, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from components_to_test.simple_net import components\ndef mine(): return components()"
    )
    mine = f"{tmp_path / 'mine.py'}:mine"
    engine = engine_class("deepspeed")
    cases = cases_of(engine, models | {mine: traits_of(mine)}, "smoke")
    run_in = {tuple(case.options.items()) for case in cases if case.model == mine}
    assert run_in >= {tuple(mode.options.items()) for mode in modes_of(engine, models)}


def test_a_mode_is_found_behind_one_reason_for_two_conditions():
    axes = {"a": (0, 1, 2), "b": (0, 1, 2), "c": (0, 1)}
    space = Space(axes, lambda row: None if row["a"] == row["b"] == 2 else "needs a and b")
    assert space.plainest() == {"a": 2, "b": 2, "c": 0}


def test_the_smoke_tier_trains_every_model_of_the_arrays(models, cases_in):
    tiers = (cases_in(name, "smoke") for name in engine_names())
    assert {case.model for cases in tiers for case in cases} == set(models) - set(TRIED_SINGLY)


def test_the_full_tier_tries_every_slow_feature(cases_in):
    cases = cases_in("fsdp2", "full")
    assert {case.model for case in cases} >= set(TRIED_SINGLY)
    for feature in SLOW_FEATURES:
        assert any(feature.items() <= vars(case).items() for case in cases), feature


@pytest.mark.parametrize("name", engine_names())
def test_the_full_tier_has_every_pair_that_a_random_walk_reaches(name, models, cases_in):
    engine = engine_class(name)
    cases = cases_in(name, "full")
    assert len({case.id for case in cases}) == len(cases)
    values_run = {pair for case in cases for pair in engine.options_of(case).items()}
    assert values_run >= {(axis, v) for axis, values in engine.axes.items() for v in values}

    def pairs_in(cases, axes):
        facts = [vars(case) | engine.options_of(case) for case in cases]
        return combinations_in([{axis: row[axis] for axis in axes} for row in facts], 2)

    def is_dealt_out(pair):
        (first_axis, model), (second_axis, _) = pair
        return first_axis == "model" and model in TRANSFORMERS and second_axis in SLOW_AXES

    draw = random.Random(0)
    for mode in modes_of(engine, models):
        axes = mode.axes
        in_mode = [case for case in cases if mode.options.items() <= case.options.items()]
        space = mode.space(avoid=Avoid.CRASHES)
        row, reached = space.plainest(), []
        for _ in range(1000):
            moved = row | {axis: draw.choice(axes[axis]) for axis in draw.sample(list(axes), 3)}
            if space.refusal(moved) is None:
                reached.append(row := moved)
        missing = combinations_in(reached, 2) - pairs_in(in_mode, axes)
        assert missing == set(filter(is_dealt_out, pairs_in(cases, axes) & missing))


def test_a_pair_behind_many_refusals_is_found(cases_in):
    cases = cases_in("colossalai-hybrid", "full")
    wanted = {"parallel": "tp_pp", "sequence_parallelism_mode": "ring"}.items()
    assert {case.check for case in cases if wanted <= case.options.items()} == set(CHECKS)


def test_the_nightly_tier_holds_the_others_with_every_triple_and_eight_ranks(models):
    engine = engine_class("zero-redundancy")
    tiers = [cases_of(engine, models, tier) for tier in ("smoke", "full", "nightly")]
    smoke, full, nightly = ({case.id for case in cases} for cases in tiers)
    assert smoke < full < nightly
    on_eight_ranks = {case.model for case in tiers[2] if case.world_size == 8}
    assert on_eight_ranks == set(models) - set(TRIED_SINGLY)

    (mode,) = modes_of(engine, models)
    axes = {**mode.axes, "world_size": (2, 3, 4), "clip": (None,)}
    del axes["model"], axes["seed"]
    draw = random.Random(0)
    drawn = ({axis: draw.choice(values) for axis, values in axes.items()} for _ in range(500))
    space = mode.space(avoid=Avoid.CRASHES)
    wanted = [row for row in drawn if not space.refusal({"model": "simple_net", "seed": 0, **row})]
    facts = [vars(case) | engine.options_of(case) for case in tiers[2] if case.clip is None]
    rows = [{axis: row[axis] for axis in axes} for row in facts]
    assert wanted
    assert combinations_in(wanted, 3) <= combinations_in(rows, 3)


@pytest.mark.parametrize("name", engine_names())
def test_a_cases_command_gives_the_same_case(name, cases_in):
    for case in cases_in(name, "smoke"):
        assert case_of(parse(command_for(case).split()[2:])) == case


@pytest.mark.parametrize("name", ["fsdp", "colossalai-zero"])
def test_each_mode_takes_each_checkpoint_route_in_the_full_tier(name, models, cases_in):
    engine = engine_class(name)
    cases = cases_in(name, "full")
    for mode in modes_of(engine, models):
        in_mode = [case for case in cases if mode.options.items() <= case.options.items()]
        plain = Case(model="simple_net", engine=name, options=mode.options, precision="fp16")
        offer = engine.checkpoint_offer(plain, models["simple_net"])
        assert {case.checkpoint_form for case in in_mode} == {"own", *offer.forms}
        assert {case.resume for case in in_mode} >= {"new", "used", "after_skip", "torch"}
        resharded = [case for case in in_mode if case.resume not in ("torch", "weights")]
        assert {(c.world_size, c.resume_world_size) for c in resharded} >= {(2, 3), (4, 2)}


@pytest.mark.parametrize("name", ["fsdp", "deepspeed"])
def test_a_reason_is_true_of_its_case(name, models, chosen_in):
    engine = engine_class(name)
    bugs = {bug.id: bug for bug in next(modes_of(engine, models)).bugs}
    chosen = chosen_in(name, "full")
    assert {reason.purpose for _, reason in chosen} >= set(Purpose) - {Purpose.CHECKPOINT_ROUTE}
    for case, reason in chosen:
        facts = vars(case) | engine.options_of(case)
        for axis, value in re.findall(r"(\w+)=([^\s,]+)", reason.detail):
            assert f"{axis}={value}" in case.model_config or spell(facts[axis]) == value, reason
        if named := re.search(r"to show (\S+) on the (\w+) backend", reason.detail):
            assert concerning([bugs[named[1]]], case, named[2]), reason


def test_a_case_keeps_its_reason_in_the_larger_tier(chosen_in):
    reasons_in_full = {case.id: reason for case, reason in chosen_in("fsdp", "full")}
    for case, reason in chosen_in("fsdp", "smoke"):
        assert reasons_in_full[case.id] == reason


def test_pytest_shows_the_reason_in_a_listing_and_with_a_failure(pytester):
    pytester.makepyfile("""
        import pytest
        from harness.case import Case
        from harness.matrix.reasons import Purpose, Reason
        from harness.plugin.cases import REASONS

        def pytest_generate_tests(metafunc):
            case = Case(model="simple_net", engine="no-such-engine")
            metafunc.config.stash[REASONS] = {case.id: Reason(Purpose.REPEAT, "just because")}
            metafunc.parametrize("case", [case], ids=["mine"])

        @pytest.fixture
        def run_case():
            return lambda case: pytest.fail("it diverges")

        def test_engine(case, run_case):
            run_case(case)
    """)
    run = functools.partial(pytester.runpytest_subprocess, "-p", "pytest_shardcheck", timeout=300)
    listing = run("--collect-only", "-v")
    listing.stdout.fnmatch_lines(
        ["test_engine?mine?", "    repeat: just because"], consecutive=True
    )
    failure = run()
    failure.stdout.fnmatch_lines(["*why the matrix has this case*", "repeat: just because"])


def test_the_coverage_page_is_up_to_date(chosen_in):
    written = page({name: chosen_in(name, "full") for name in BUILT_IN})
    stored = Path(__file__).parents[2] / "docs" / "coverage.md"
    assert written == stored.read_text(encoding="utf-8"), "run: make docs"
