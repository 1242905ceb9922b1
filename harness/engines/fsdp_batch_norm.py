"""Under mixed precision with a wrap policy, FSDP gives batch norm units of its own, in fp32."""

from typing import Any

from torch import nn

from harness.case import Case
from harness.workload.traits import ModelTraits

HELP = "batch norm was cast like the other layers, where FSDP would leave it in fp32"


def help_with(case: Case, traits: ModelTraits, casts: bool) -> list[str]:
    return [HELP] * (casts and traits.running_stats and not case.unmended)


def precision_arguments(case: Case) -> dict[str, Any]:
    """For `MixedPrecision`."""
    return {} if case.unmended else {"_module_classes_to_ignore": ()}


def left_in_fp32(case: Case, model: nn.Module, has_policy: bool) -> frozenset[str]:
    layers = model.named_modules() if case.unmended and has_policy else ()
    return frozenset(path for path, m in layers if isinstance(m, nn.modules.batchnorm._BatchNorm))
