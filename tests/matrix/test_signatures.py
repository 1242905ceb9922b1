"""A known bug excuses what looks like it, and nothing else."""

import importlib.util
import itertools
import json
import sys

import pytest
import torch

from benchmarks import faults_behind_bugs
from harness.case import Case, UsageError
from harness.engines.versions import library_version
from harness.judge.decide import decide
from harness.judge.marks import Mark
from harness.judge.tensors import exact
from harness.judge.trace import Moment, Trace
from harness.judge.verdict import Finding
from harness.ledger.bugs import explain
from harness.ledger.files import built_in_files, read_ledgers
from harness.ledger.signature import to_paste

ENTRY = 'format = 1\n[[bug]]\nid = "mine"\nengine = "ddp"\ncause = "Known."\n'
TRUTH = {"a.weight": torch.arange(1.0, 5), "b[0].bias": torch.ones(2)}
BUILT_IN = read_ledgers(built_in_files())


@pytest.fixture
def read(tmp_path):
    def read(lines):
        (tmp_path / "mine.toml").write_text(ENTRY + lines)
        return read_ledgers([tmp_path / "mine.toml"])

    return read


def verdict_of(*steps, doubts=()):
    """Each step is a function from the true tensors to the engine's."""
    trace = Trace(0, required={("gradient", "a.weight")}, doubts=list(doubts))
    for number, change in enumerate(steps, 1):
        trace.figures.append((Moment(number, "training"), exact("gradient", change(), TRUTH)))
    return decide([trace])


def times(factor, only=None):
    return lambda: {n: t * factor if only in (None, n) else t for n, t in TRUTH.items()}


def shifted(by):
    return lambda: {name: tensor + by for name, tensor in TRUTH.items()}


@pytest.mark.parametrize(
    ("signature", "steps", "is_excused"),
    [
        ("factor = 0.5", [times(0.5)], True),
        ("factor = 0.5", [times(-500)], False),
        ("factor = 0.5", [times(0)], False),
        ("factor = 0.5", [times(0.501)], False),
        ("factor = 0.5", [times(float("nan"))], False),
        ("factor = 0.5", [times(0.5), times(0.5), times(3)], False),
        ("factor = [0.1, 2]", [shifted(-0.5)], False),
        ("factor = [0.1, 2], size = 0.3", [shifted(-0.5)], True),
        ("size = 0.01", [shifted(0.01)], True),
        ("size = 0.01", [shifted(0.1)], False),
        ("size = [0.5, 2]", [shifted(0.01)], False),
        ('tensors = "*.weight"', [times(0, "a.weight")], True),
        ('tensors = "*.weight"', [times(0)], False),
        ("steps = [2]", [times(1), times(0)], True),
        ("steps = [2]", [times(0), times(0)], False),
        ('situation = "loading"', [times(0)], False),
    ],
)
def test_what_falls_outside_a_signature_fails(read, signature, steps, is_excused):
    bugs = read(f'quantity = "gradient"\nsignature = {{ {signature} }}')
    assert (not explain(verdict_of(*steps), bugs, bugs, {}).unexplained) is is_excused


@pytest.mark.parametrize(
    "steps",
    [
        [times(-500)],
        [times(1 / 3), times(0.3)],
        [shifted(1)],
        [times(0, "b[0].bias")],
        [times(1e999)],
    ],
)
def test_a_failures_own_signature_can_be_pasted_and_excuses_no_other(read, steps):
    verdict = verdict_of(*steps)
    bugs = read(to_paste(verdict.findings))
    assert not explain(verdict, bugs, bugs, {}).unexplained
    assert explain(verdict_of(times(7)), bugs, bugs, {}).unexplained


@pytest.mark.parametrize("condition", ["when = { clip = true }", "unless = { clip = false }"])
def test_a_signature_with_a_condition_excuses_nothing_in_other_cases(read, condition):
    bugs = read(f'quantity = "gradient"\nsignature = {{ {condition}, factor = 0.5 }}')
    assert not explain(verdict_of(times(0.5)), bugs, bugs, {"clip": True}).unexplained
    assert explain(verdict_of(times(0.5)), bugs, bugs, {"clip": False}).unexplained


def test_a_doubt_survives_a_known_bug_unless_its_entry_brings_it(read):
    verdict = verdict_of(times(0.5), doubts=["never compared: update"])
    for lines, doubts in (("", ("never compared: update",)), ('doubts = "never compared"', ())):
        bugs = read(f'quantity = "gradient"\n{lines}')
        assert explain(verdict, bugs, bugs, {}).doubts == doubts


def test_a_quantity_is_read_however_it_is_capitalised(read):
    assert read('quantity = "GRADIENT"') == read('quantity = "gradient"')


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ('quantity = "gradients"', "unknown quantity 'gradients'; the nearest is 'gradient'"),
        ('quantity = "loss"\nsituation = "load"', "the nearest is 'loading'"),
        ('quantity = "loss"\nsignature = { factr = 2 }', "unknown key of a signature"),
        ('quantity = "loss"\nsignature = { size = [2, 1] }', r"\[least, most\]"),
        ('quantity = "loss"\nsignature = { factor = nan }', r"\[least, most\]"),
        ('quantity = "loss"\nsignature = { quantity = "step" }', "that its entry names"),
        ('crash = "x"\nsignature = { factor = 2 }', "that its entry names"),
        ('quantity = "loss"\nwhen = ' + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ('quantity = "loss"\ntimeout = ' + "9" * 5000, "cannot read the ledger"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_is_named(read, lines, problem):
    with pytest.raises(UsageError, match=problem):
        read(lines)


@pytest.mark.parametrize("bug", [b for b in BUILT_IN if not b.crash], ids=lambda bug: bug.id)
def test_a_built_in_entry_has_a_signature_and_excuses_no_gradient_of_any_size(bug):
    assert bug.signatures
    of_values = [s for s in bug.signatures if not s.places]
    own = [s for s in of_values if "gradient" in (s.quantities or bug.quantities)]
    assert "gradient" not in bug.quantities or (own and all(s.factor or s.size for s in own))
    # This one is a gradient of zero, on any model.
    factors = (-1, -500) if bug.id == "fsdp2-bf16-premul-sum-is-zero" else (0, -1, -500)
    for factor, situation in itertools.product(factors, ("training", "scale grows")):
        mark = Mark(3, ("any.weight", "any.bias"), abs(factor - 1), factor, 1e-6, True)
        finding = Finding(3, situation, "gradient", mark.tensors, (0,), 2.0, 1.0, None)
        assert not any(signature.fits(finding, mark) for signature in own)


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
@pytest.mark.parametrize("factor", [-4.0, 0.0, 1.1])
def test_a_fault_in_the_very_step_that_a_real_bug_halves_is_caught(factor):
    case = Case(model="simple_net", engine="deepspeed", check="overflow", precision="fp16")
    step = faults_behind_bugs.excused_steps(case)[0]
    assert faults_behind_bugs.is_caught(case, faults_behind_bugs.Fault("", step, factor))


def test_an_editable_install_lends_its_version_to_no_other_checkout(tmp_path, monkeypatch):
    for checkout in ("installed", "other"):
        (tmp_path / checkout / "some_engine").mkdir(parents=True)
        (tmp_path / checkout / "some_engine" / "__init__.py").touch()
    (info := tmp_path / "some_engine-1.2.dist-info").mkdir()
    (info / "METADATA").write_text("Name: some_engine\nVersion: 1.2\n")
    origin = {"url": (tmp_path / "installed").as_uri(), "dir_info": {"editable": True}}
    (info / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "installed"), str(tmp_path), *sys.path])
    assert library_version.__wrapped__("some_engine") == "1.2"
    sys.path.insert(0, str(tmp_path / "other"))
    assert library_version.__wrapped__("some_engine").startswith("from ")
