"""Which of a case's options the installed DeepSpeed lacks, found by asking it.

It passes over many a key that it does not know, and would train as if the option were off.
"""

from collections.abc import Iterator
from typing import Any

from harness.case import Case, Options
from harness.engines.deepspeed.declarations.options import AXES
from harness.engines.deepspeed.drivers.config import build_config
from harness.engines.deepspeed.drivers.config_validation import knows
from harness.engines.protocol import LossScaling
from harness.engines.versions import has_name

_NAMES_NEEDED = {
    ("boundary", "coalesced"): "deepspeed:DeepSpeedEngine.coalesce_grad_reduction",
    ("backward", "tensor"): "deepspeed:DeepSpeedEngine.scale",
    ("dualpipev", True): "deepspeed.pipe:DualPipeVModule",
    ("optimizer_type", "Muon"): "deepspeed.runtime.config:MUON_OPTIMIZER",
}


def lacked_options(case: Case, options: Options) -> list[str]:
    def keys_with(own: Options) -> dict[tuple[str, ...], Any]:
        return dict(_leaves(build_config(case, own, LossScaling(1.0, 1), elements=1000)))

    def is_lacked(name: str) -> bool:
        if needed := _NAMES_NEEDED.get((name, options[name])):
            return not has_name(needed)
        otherwise = keys_with({**options, name: AXES[name][0]})
        return not all(knows(key, value) for key, value in keys.items() if key not in otherwise)

    keys = keys_with(options)
    return [name for name in case.options if name != "stage" and is_lacked(name)]


def _leaves(section: dict[str, Any], *path: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _leaves(value, *path, key)
        else:
            yield (*path, key), value
