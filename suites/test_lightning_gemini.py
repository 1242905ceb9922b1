"""Chunk-based ZeRO under Lightning: a Fabric strategy over Gemini, held to DDP.

The strategy is harness/engines/lightning/gemini_strategy.py. Two hazards of such a strategy are
tested too: a skip for want of its library that nobody notices, and an import that breaks forks.
"""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import nn

from harness import DistEnv
from harness.case import CHECKS, Case
from harness.engines.catalog import why_unavailable
from harness.engines.colossalai.drivers import gemini_plugin
from harness.engines.lightning.drivers.fabric import Lightning
from harness.engines.lightning.drivers.gemini_setup import DEFAULTS
from harness.engines.lightning.drivers.setup import launch
from harness.run.imports import for_the_matrix
from suites.requirements import needs


def under_gemini(model: str = "simple_net", **settings: Any) -> Case:
    return Case(model=model, engine="lightning", options={"strategy": "gemini"}, **settings)


@pytest.mark.dist
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("check", CHECKS)
def test_trains_as_ddp_does(check: str, precision: str, run_case: Callable[[Case], None]) -> None:
    run_case(under_gemini(check=check, precision=precision))


@pytest.mark.dist
@pytest.mark.parametrize("model", ["gpt2", "lora"], ids=["tied", "frozen"])
def test_resumes_with_special_weights(model: str, run_case: Callable[[Case], None]) -> None:
    run_case(under_gemini(model, check="checkpoint", precision="bf16"))


@needs("lightning")
@needs("colossalai")
@pytest.mark.dist(
    world_size=2, pool="lightning", preload=for_the_matrix(Lightning.preload_for(under_gemini()))
)
def test_says_what_it_cannot_do(dist_env: DistEnv) -> None:
    from harness.engines.lightning.gemini_strategy import GeminiStrategy

    gemini_plugin.install_stand_ins(dist_env.device, DEFAULTS)
    with pytest.raises(ValueError, match="give the precision to GeminiStrategy"):
        launch(dist_env, GeminiStrategy(), precision="bf16-true")

    fabric = launch(dist_env, GeminiStrategy(precision="bf16"))
    layer = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(layer.parameters())
    with pytest.raises(RuntimeError, match="the model before its optimizer"):
        fabric.setup_optimizers(optimizer)
    model = fabric.setup_module(layer)
    with pytest.raises(RuntimeError, match="only one model"):
        fabric.setup_module(nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="the optimizer before the first backward"):
        fabric.backward(torch.zeros((), requires_grad=True))
    with pytest.raises(NotImplementedError, match="give GeminiStrategy a max_norm"):
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
    gemini_plugin.release(fabric.strategy.plugin)


@needs("lightning")
@pytest.mark.dist
def test_a_missing_colossalai_is_named(monkeypatch: pytest.MonkeyPatch) -> None:
    """The reason is that of the skip, which --dist-require turns into a failure."""
    monkeypatch.setitem(sys.modules, "colossalai", None)  # as if it were not installed
    assert "pip install colossalai" in str(why_unavailable(Lightning, under_gemini()))
    assert why_unavailable(Lightning, Case(model="simple_net", engine="lightning")) is None


@pytest.mark.dist
def test_collecting_imports_neither_library() -> None:
    """So neither can touch CUDA in the process that goes on to start ranks."""
    script = f"import sys, {Lightning.__module__}; print(*sys.modules)"
    root = Path(__file__).parents[1]
    imported = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)
    assert not {"colossalai", "lightning"} & set(imported.split())
