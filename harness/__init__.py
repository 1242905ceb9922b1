"""Checks whether sharded training computes what plain DDP computes.

Names are imported on first use, so that pytest can load the plugin without loading torch.
PYTEST_DONT_REWRITE, or pytest warns when this was imported before it, as by `shardcheck run`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.asserting.api import assert_agrees
    from harness.engines.optimizer_engine import OptimizerEngine
    from harness.engines.protocol import Engine
    from harness.judge.loose import loose_close
    from harness.judge.verdict import CannotJudge, Divergence
    from harness.ranks import DistEnv, free_port, launch, spawn
    from harness.run.api import check
    from harness.scripts.api import compare
    from harness.testing.comparison import (
        assert_close,
        assert_close_loose,
        assert_equal,
        assert_equal_in_group,
        assert_hf_output_close,
        assert_not_equal,
        check_state_dict_equal,
        check_state_dict_equal_pytree,
        has_inf_or_nan,
    )
    from harness.testing.data import DummyDataloader
    from harness.testing.parameters import parameterize
    from harness.testing.preparation import clear_cache_before_run, seed_all
    from harness.testing.reruns import rerun_if_address_is_in_use, rerun_on_exception
    from harness.testing.skips import run_on_environment_flag, skip_if_not_enough_gpus

__all__ = [
    "CannotJudge",
    "DistEnv",
    "Divergence",
    "DummyDataloader",
    "Engine",
    "OptimizerEngine",
    "assert_agrees",
    "assert_close",
    "assert_close_loose",
    "assert_equal",
    "assert_equal_in_group",
    "assert_hf_output_close",
    "assert_not_equal",
    "check",
    "check_state_dict_equal",
    "check_state_dict_equal_pytree",
    "clear_cache_before_run",
    "compare",
    "free_port",
    "has_inf_or_nan",
    "launch",
    "loose_close",
    "parameterize",
    "rerun_if_address_is_in_use",
    "rerun_on_exception",
    "run_on_environment_flag",
    "seed_all",
    "skip_if_not_enough_gpus",
    "spawn",
]

_NAMES_BY_MODULE = {
    "asserting.api": ["assert_agrees"],
    "engines.optimizer_engine": ["OptimizerEngine"],
    "engines.protocol": ["Engine"],
    "run.api": ["check"],
    "scripts.api": ["compare"],
    "judge.loose": ["loose_close"],
    "judge.verdict": ["CannotJudge", "Divergence"],
    "ranks": ["DistEnv", "free_port", "launch", "spawn"],
    "testing.comparison": [
        "assert_close",
        "assert_close_loose",
        "assert_equal",
        "assert_equal_in_group",
        "assert_hf_output_close",
        "assert_not_equal",
        "check_state_dict_equal",
        "check_state_dict_equal_pytree",
        "has_inf_or_nan",
    ],
    "testing.data": ["DummyDataloader"],
    "testing.parameters": ["parameterize"],
    "testing.preparation": ["clear_cache_before_run", "seed_all"],
    "testing.reruns": ["rerun_if_address_is_in_use", "rerun_on_exception"],
    "testing.skips": ["run_on_environment_flag", "skip_if_not_enough_gpus"],
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            globals()[name] = getattr(import_module(f"harness.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'harness' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
