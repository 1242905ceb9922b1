"""A whole comparison in which both commands step copies, in one process each."""

from pathlib import Path

from harness.scripts.api import run_comparison
from harness.scripts.comparison import Comparison

SCRIPT = Path(__file__).parents[2] / "suites/script_layouts/own_optimizers.py"


def test_a_layer_that_never_gets_its_copy_back(warm_start):
    comparison = Comparison(
        command=f"python {SCRIPT} --bf16 --style flat --fault ungathered",
        baseline=f"python {SCRIPT} --bf16 --style masters",
        steps=3,
        backend="gloo",
        timeout=600,
    )
    (finding,) = run_comparison(comparison).verdict.findings
    assert (finding.quantity, finding.step, finding.tensors) == ("update", 1, ("6.weight",))
    assert finding.diagnosis.kind == "not_moved"
