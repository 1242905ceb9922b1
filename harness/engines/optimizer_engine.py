"""The short way to adapt a sharded optimizer: say how it is built, and the rest is found."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harness.case import Case
from harness.engines.protocol import Engine, Job, evaluating
from harness.engines.reader import number_of
from harness.engines.recipe import Recipe
from harness.engines.rules import Rule
from harness.engines.traced_shards import Shard, TracedReader, number_elements, places_in
from harness.judge.verdict import CannotJudge
from harness.workload.objective import DTYPES, Batch, cast_floats
from harness.workload.traits import ModelTraits


class OptimizerEngine(Engine):
    """For an optimizer with `step` and `zero_grad`, over a model whose weights stay whole."""

    rules = (
        Rule("an OptimizerEngine scales no loss, and so has no fp16", when={"precision": "fp16"}),
        Rule("give --optimizer adamw, adam or sgd", when={"optimizer": "own"}),
        Rule(
            "an OptimizerEngine has no no_sync, no schedule and no second group",
            when=[{"no_sync": True}, {"schedule": True}, {"two_groups": True}],
        ),
    )

    @abstractmethod
    def build(self, model: nn.Module, optimizer_class: Any, **settings: Any) -> Any:
        """Returns the optimizer; or, where it wraps the model too, the model and the optimizer."""

    def shards(self, optimizer: Any) -> Iterable[Shard]:
        """Each tensor of weights that this rank steps, with its state under torch's keys."""
        held = [each for value in vars(optimizer).values() for each in _listed(value)]
        inner = [each for each in held if isinstance(each, torch.optim.Optimizer)]
        if not inner and not isinstance(optimizer, torch.optim.Optimizer):
            raise CannotJudge(
                f"{type(optimizer).__name__} holds no torch optimizer, so {type(self).__name__} "
                "must define `shards`"
            )
        for own in inner or [optimizer]:
            for group in own.param_groups:
                yield from ((tensor, own.state.get(tensor, {})) for tensor in group["params"])

    def clip(self, max_norm: float) -> float | Tensor | None:
        """Clips the gradient, or has the coming step do so. It may return the norm."""
        raise NotImplementedError

    @classmethod
    def refusal(cls, case: Case, traits: ModelTraits) -> str | None:
        if case.clip and cls.clip is OptimizerEngine.clip:
            return "its class does not define `clip`"
        return super().refusal(case, traits)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        # A first build, on weights that spell out their own places, shows how it shards them.
        number_elements(numbered := job.build_model())
        shapes = {name: parameter.shape for name, parameter in numbered.named_parameters()}
        places = places_in([t for t, _ in self.shards(self._built(numbered)[1])], shapes)
        del numbered

        dtype = DTYPES[job.case.precision]
        self.model, self.optimizer = self._built(job.model.to(dtype))
        masters = torch.float32 if self.keeps_masters(job.case) else dtype
        if any(tensor.dtype is not masters for tensor, _ in self.shards(self.optimizer)):
            raise CannotJudge(
                f"the optimizer does not step weights in {masters}: if it keeps no fp32 masters, "
                'say axes = {"master_weights": (False,)}'
            )
        self.reader = TracedReader(
            job.model, lambda: list(self.shards(self.optimizer)), places, job.optimizer
        )
        self.recipe = Recipe(
            compute=dtype,
            reduction=dtype,
            accumulation=dtype,
            buffers=dtype,
            masters=masters,
            optimizer_state=masters,
            broadcasts_buffers=bool(getattr(self.model, "broadcast_buffers", False)),
            unused="either",
        )

    def _built(self, model: nn.Module) -> tuple[nn.Module, Any]:
        plan = self.job.optimizer
        built = self.build(model, plan.optimizer_class, **plan.defaults)
        return built if isinstance(built, tuple) else (model, built)

    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        for batch in micro_batches:
            (self._loss(batch) / len(micro_batches)).backward()
        norm = self.clip(self.job.case.clip) if self.job.case.clip else None
        self.optimizer.step()
        self.optimizer.zero_grad()
        return number_of(norm)

    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        with evaluating(self.model):
            self._loss(micro_batches[0])
        return True

    def _loss(self, batch: Batch) -> Tensor:
        data = cast_floats(batch.data, self.recipe.compute)
        return self.job.objective(self.model, Batch(data, batch.label))


def _listed(value: object) -> Iterable[object]:
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple) else [value]
