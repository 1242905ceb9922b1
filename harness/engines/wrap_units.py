"""Picks the submodules that FSDP gathers one at a time. The root keeps what is left."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def _outermost_members(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, CONTAINERS) and _has_forward(child):
            yield child
        else:
            yield from _outermost_members(child)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(tensor) for _, tensor in module.named_parameters(remove_duplicate=False))


def never_called(model: nn.Module) -> set[nn.Module]:
    """Layers whose weights torch's own modules read without calling them, so no hook runs."""
    return {each.out_proj for each in model.modules() if isinstance(each, nn.MultiheadAttention)}


def _wrappable(model: nn.Module, candidates: list[nn.Module]) -> list[nn.Module]:
    """A tied weight must stay in a unit that holds all its users."""
    everywhere, left_out = _uses(model), {model, *never_called(model)}
    return [
        module
        for module in dict.fromkeys(candidates)
        if module not in left_out
        and _has_forward(module)
        and (inside := _uses(module))
        and all(count == everywhere[tensor] for tensor, count in inside.items())
    ]


def blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost containers, or else the model's children."""
    return _wrappable(model, list(_outermost_members(model)) or list(model.children()))


def layers(model: nn.Module) -> list[nn.Module]:
    """The modules with parameters of their own, parents before their children.

    The first stays in the root: transformers takes the dtype of its masks from a model's first
    parameter, which must therefore be gathered, and not an fp32 shard.
    """
    owners = [module for module in model.modules() if list(module.parameters(recurse=False))]
    return _wrappable(model, owners[1:])


def units(model: nn.Module, wrap: str) -> list[nn.Module]:
    return [] if wrap == "root" else {"blocks": blocks, "layers": layers}[wrap](model)
