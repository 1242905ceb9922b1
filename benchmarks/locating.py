"""Plants a fault in one module at a time, and counts how often `first module` names just that one.

python -m benchmarks.locating [--runs N]
"""

import argparse
import copyreg
import functools
import random
from abc import ABCMeta
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from benchmarks.running import share
from harness.case import Case
from harness.engines.catalog import engine_class
from harness.engines.declarations import refusal_of
from harness.engines.protocol import Engine, Job
from harness.run.locating import located
from harness.run.runner import run_case
from harness.workload.finding import find_model
from harness.workload.probing import traits_of

LAYOUTS: list[tuple[str, dict[str, Any]]] = [
    ("ddp", {}),
    ("fsdp", {}),
    ("fsdp2", {"parallelism": "fsdp"}),
    ("fsdp2", {"parallelism": "tp"}),
    ("fsdp2", {"parallelism": "pp"}),
    ("deepspeed", {"stage": 3}),
    ("colossalai-hybrid", {"parallel": "tp"}),
    ("colossalai-hybrid", {"parallel": "pp"}),
]
MODELS = ("simple_net", "nested_model", "gpt2", "llama", "bert")
WAYS = ("forward", "backward")
FACTOR = 1.25


class Plant(NamedTuple):
    case: Case
    module: str
    way: str


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, forward: float, backward: float) -> Tensor:
        context.factor = backward
        return values * forward

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0] * context.factor, None, None


def _spoil(module: nn.Module, way: str) -> None:
    forward = module.forward

    def scaled(tree: Any, *factors: float) -> Any:
        return tree_map_only(
            Tensor, lambda t: _Scaled.apply(t, *factors) if t.requires_grad else t, tree
        )

    @functools.wraps(forward)
    def spoilt(*args: Any, **kwargs: Any) -> Any:
        if way == "forward":
            return scaled(forward(*args, **kwargs), FACTOR, 1.0)
        args, kwargs = scaled((args, kwargs), 1.0, FACTOR)
        return forward(*args, **kwargs)

    module.forward = spoilt


class _PlantedType(ABCMeta):
    plant: Plant


# So that a rank makes the class anew.
copyreg.pickle(_PlantedType, lambda planted: (engine_with, (planted.plant,)))  # type: ignore[arg-type,return-value]


def engine_with(plant: Plant) -> type[Engine]:
    base: Any = engine_class(plant.case.engine)

    class Planted(base, metaclass=_PlantedType):
        def __init__(self, job: Job) -> None:
            super().__init__(job)
            if plant.module in self.modules:
                _spoil(self.modules[plant.module], plant.way)

    Planted.plant = plant
    return Planted


def draw_plant(draw: random.Random, layouts: list[tuple[str, dict[str, Any]]] = LAYOUTS) -> Plant:
    engine, options = draw.choice(layouts)
    while True:
        model, precision = draw.choice(MODELS), draw.choice(("fp32", "fp32", "bf16"))
        case = Case(model=model, engine=engine, options=options, precision=precision, accumulate=2)
        if not refusal_of(engine_class(engine), case, traits_of(model)):
            break
    way = draw.choice(WAYS)
    return Plant(case, draw.choice(_called(model)[way]), way)


@functools.cache
def _called(name: str) -> dict[str, list[str]]:
    """The layers and blocks in which each kind of fault acts. The outermost span the stages."""
    model, called = find_model(name), {way: dict[str, None]() for way in WAYS}
    module = model.build(0)

    def note(path: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        called["forward"][path] = None
        if any(torch.is_tensor(t) and t.requires_grad for t in (*args, *kwargs.values())):
            called["backward"][path] = None

    for path, layer in module.named_modules():
        is_outer = any(isinstance(inner, nn.ModuleList) for inner in layer.modules())
        if path and not is_outer and [*layer.parameters()]:
            layer.register_forward_hook(functools.partial(note, path), with_kwargs=True)
    model.objective(torch.device("cpu"))(module, model.batches([0])[0])
    return {way: list(paths) for way, paths in called.items()}


def module_found(plant: Plant) -> str | None:
    engine = engine_with(plant)
    found = located(run_case(plant.case, engine), engine).verdict.first_module
    return found and found[0]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.locating", description=__doc__)
    parser.add_argument("--runs", type=int, default=100, metavar="N")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    arguments = parser.parse_args()
    draw, exact = random.Random(arguments.seed), 0
    plants = [draw_plant(draw) for _ in range(arguments.runs)]
    for plant in sorted(plants, key=lambda plant: plant.case.engine):
        if (found := module_found(plant)) == plant.module:
            exact += 1
        else:
            print(f"{plant.case.id}: {plant.way} in {plant.module}, found {found}", flush=True)
    print(f"located exactly: {share(exact, len(plants))}")


if __name__ == "__main__":
    main()
