"""On emulated GPUs, the `kernels` package fetches nothing from the Hugging Face Hub.

A layer keeps its own forward. A kernel that is asked for by name is missing in the way that one
without a build for this system is, so its caller takes its plain path if it has one. FlashAttention
2 has a stand-in, because a model that is configured for it has no other path.

Importing this does not import torch, since any project may have a module named `kernels`.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from harness.emulated import stand_ins

_FLASH_ATTENTION_2 = ("kernels-community/flash-attn", "kernels-community/flash-attn2")
# transformers' checks of a request for FlashAttention, as its releases have named them.
_FLASH_ATTENTION_CHECKS = (
    "_check_and_enable_flash_attn_2",
    "_flash_attn_2_can_dispatch",
    "_flash_attn_3_can_dispatch",
    "_flash_attn_can_dispatch",
)
_FLASH_ATTENTION_ADVICE = (
    'Pass attn_implementation="sdpa". With a recent transformers and the `kernels` package, '
    '"flash_attention_2" runs too'
)


class KernelNotFound(NotImplementedError, FileNotFoundError):
    """The second is what callers with a plain path catch."""


class FlashAttentionNotFound(NotImplementedError, ImportError):
    """The second is what scripts that go on to try "sdpa" catch."""


def _refusal(kernel: str, *advice: str) -> str:
    importlib.import_module("torch")  # which loads the emulated GPUs
    from harness.emulated.refusals import cannot_run

    return str(cannot_run(kernel, *advice))


def _get_kernel(repo_id: str, *args: Any, **kwargs: Any) -> ModuleType:
    if repo_id in _FLASH_ATTENTION_2:
        stand_ins.note("FlashAttention 2, by torch's attention")
        return importlib.import_module("harness.emulated.flash_attention")
    raise KernelNotFound(_refusal(repo_id))


def _has_kernel(repo_id: str, *args: Any, **kwargs: Any) -> bool:
    return repo_id in _FLASH_ATTENTION_2


def _kernelize(model: Any, *args: Any, use_fallback: Any = True, **kwargs: Any) -> Any:
    if not use_fallback:
        raise KernelNotFound(_refusal("kernelize(use_fallback=False)"))
    stand_ins.note("the Hub's kernels, by the layers' own code")
    return model


def fetch_nothing(kernels: ModuleType) -> None:
    if not hasattr(kernels, "get_locked_kernel"):  # a project's own module of this name
        return
    replacements: dict[str, Callable[..., Any]] = {
        "get_kernel": _get_kernel,
        "get_locked_kernel": _get_kernel,
        "load_kernel": _get_kernel,
        "has_kernel": _has_kernel,
        "kernelize": _kernelize,
    }
    # The package's modules have imported these from each other.
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "kernels"]
    for module in modules:
        for name, replacement in replacements.items():
            if callable(vars(module).get(name)):
                setattr(module, name, replacement)


def explain_refusal(modeling_utils: ModuleType) -> None:
    """transformers would tell the user to install flash-attn, which would not help."""
    model_class = modeling_utils.PreTrainedModel
    for name in vars(model_class).keys() & _FLASH_ATTENTION_CHECKS:
        check = vars(model_class)[name]
        if isinstance(check, classmethod):
            setattr(model_class, name, classmethod(_explained(check.__func__)))
        else:
            setattr(model_class, name, _explained(check))


def _explained(check: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(check)
    def check_and_explain(*args: Any, **kwargs: Any) -> Any:
        try:
            return check(*args, **kwargs)
        except ImportError as error:
            refusal = _refusal("FlashAttention", _FLASH_ATTENTION_ADVICE)
            raise FlashAttentionNotFound(refusal) from error

    return check_and_explain
