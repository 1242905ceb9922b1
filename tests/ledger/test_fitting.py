"""Which known bugs are named for a script's divergence."""

import pytest

from harness.case import UsageError
from harness.causes import free_text
from harness.causes.scripts import uneven_batches
from harness.judge.decide import decide
from harness.judge.trace import Figure, Fit, Moment, Trace
from harness.ledger.files import built_in_files, read_ledgers
from harness.scripts.comparison import Comparison
from harness.scripts.result import ScriptResult

DDP, ZERO_REDUNDANCY = {"engine": "ddp"}, {"engine": "zero-redundancy"}
LEDGER = """
format = 1

[[bug]]
id = "halved"
engine = "zero-redundancy"
cause = "It halves."
when = { precision = "bf16", clip = true }
quantity = "gradient"
signature = { factor = 0.5, steps = 7 }

[[bug]]
id = "vague"
engine = "deepspeed"
cause = "It is off."
when = [{ stage = 2 }, { stage = 3, clip = true }]
quantity = "gradient"
signature = { size = 0.6 }

[[bug]]
id = "unsigned"
engine = ["ddp", "deepspeed"]
cause = "It has no signature, so any wrong gradient would fit it."
quantity = "gradient"
"""


@pytest.fixture(scope="module")
def built_in():
    return read_ledgers(built_in_files())


@pytest.fixture
def ledger(tmp_path):
    def read(text=LEDGER):
        (file := tmp_path / "ledger.toml").write_text(text)
        return read_ledgers([file])

    return read


def known(bugs, *engine_settings, factor=0.5, cause=None, **fields):
    """Fits them to a script whose first gradient is `factor` times the baseline's."""
    fit = Fit(truth=1.0, factor=factor)
    figure = Figure("gradient", "w", abs(factor - 1), allowance=1e-6, cause=cause, fit=fit)
    trace = Trace(0, figures=[(Moment(1, "training"), [figure])])
    defaults = {"precision": "bf16", "versions": {"torch": "2.13.0", "deepspeed": "0.20.3"}}
    result = ScriptResult(
        comparison=Comparison(command="python train.py"),
        verdict=decide([trace]),
        backend="gloo",
        stand_ins=(),
        command="",
        steps=1,
        ranks=2,
        engine="words that mean nothing to the ledger",
        engine_settings=engine_settings,
        **defaults | fields,
    )
    return result.with_known_bugs(bugs).known


def ids(lines):
    return [line.partition(":")[0] for line in lines]


def test_a_bug_of_one_of_two_layouts_fits_and_says_what_else_it_needs(ledger):
    assert known(ledger(), DDP, ZERO_REDUNDANCY) == ("halved: It halves. (it needs clipping)",)


def test_another_engine_setting_or_factor_does_not_fit(ledger):
    bugs = ledger()
    assert known(bugs, DDP) == ()
    assert known(bugs) == ()
    assert known(bugs, ZERO_REDUNDANCY, precision="fp32") == ()
    assert known(bugs, ZERO_REDUNDANCY, factor=0.25) == ()


@pytest.mark.parametrize(("stage", "expected"), [(1, []), (2, ["vague"]), (3, [])])
def test_a_mere_size_fits_only_where_all_conditions_are_known_to_hold(ledger, stage, expected):
    assert ids(known(ledger(), {"engine": "deepspeed", "stage": stage})) == expected


def test_a_trainers_bug_fits_by_the_layout_under_it(ledger):
    entry = LEDGER.replace('"zero-redundancy"', '"accelerate"')
    bugs = ledger(entry.replace('precision = "bf16"', 'strategy = "deepspeed1"'))
    versions = {"accelerate": "1.16.0"}
    assert ids(known(bugs, {"engine": "deepspeed", "stage": 1}, versions=versions)) == ["halved"]
    assert known(bugs, {"engine": "deepspeed", "stage": 3}, versions=versions) == ()


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        (uneven_batches("tokens", True, least=5, most=9), ["trainer-tokens-weighted-by-rank"]),
        (uneven_batches("samples", True, least=5, most=9), []),
        (free_text("not weighted by their tokens"), []),
        (None, []),
    ],
)
def test_a_signatures_cause_is_matched_by_kind_and_details(built_in, cause, expected):
    versions = {"transformers": "4.51.3"}
    lines = known(built_in, DDP, factor=0.9, cause=cause, trainer="trainer", versions=versions)
    assert ids(lines) == expected


def test_a_signatures_cause_cannot_be_words(ledger):
    with pytest.raises(UsageError, match="unknown kind of cause"):
        ledger(LEDGER.replace("size = 0.6", 'size = 0.6, cause = "not clipped"'))
