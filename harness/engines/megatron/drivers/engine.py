"""Megatron-Core: its own network with the plain model's weights, under its own schedules."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.case import Case
from harness.engines.layout_protocol import Chunks
from harness.engines.layouts import layout_of
from harness.engines.megatron import standins
from harness.engines.megatron.declarations import engine as declared
from harness.engines.megatron.declarations.grid import Grid
from harness.engines.megatron.drivers import groups, support
from harness.engines.megatron.drivers.architecture import architecture_of
from harness.engines.megatron.drivers.checkpoints import Checkpoints
from harness.engines.megatron.drivers.fsdp_checkpoints import FsdpCheckpoints
from harness.engines.megatron.drivers.mending import mended
from harness.engines.megatron.drivers.network import build_networks
from harness.engines.megatron.drivers.optimizer import Schedules, build_optimizer
from harness.engines.megatron.drivers.plain_modules import plain_modules
from harness.engines.megatron.drivers.wrappers import weights_gathered, wrap
from harness.engines.megatron.plain_names import ROTARY_BUFFER, NameMap, Share
from harness.engines.megatron.readers import pieces_of
from harness.engines.protocol import Engine, Job, evaluating
from harness.engines.recipe import Placement, Recipe
from harness.workload.objective import DTYPES, Batch

# Megatron gives these on every rank, whatever the case.
_IDLE_WARNINGS = (
    "full scope is deprecated|Apex is not installed|.*CUDA_DEVICE_MAX_CONNECTIONS"
    "|The .grad attribute of a Tensor that is not a leaf"
)


class Megatron(declared.Megatron, Engine):
    @classmethod
    def unsupported(cls, case: Case) -> str | None:
        return support.unsupported(case, cls.options_of(case))

    def __init__(self, job: Job) -> None:
        from megatron.core import parallel_state

        super().__init__(job)
        warnings.filterwarnings("ignore", _IDLE_WARNINGS)
        grid = Grid.of(self.options, job.reshards)
        groups.arrange(grid)
        plain: Any = job.build_model()
        family = declared.FAMILIES[job.traits.class_name]
        architecture = architecture_of(family, plain.config)
        self._vocabulary = plain.config.vocab_size
        self.networks = networks = build_networks(job, self.options, grid, architecture)
        pieces = _give_weights(networks, family, plain)
        self.modules = plain_modules(networks, pieces)

        fsdp = self.options["fsdp"]
        if fsdp and grid.tp > 1:
            standins.install_linear(job.env.device)
        if family == "mixtral":
            standins.install_router_product(job.env.device)
        self.chunks = wrap(networks, self.options)
        self.optimizer = build_optimizer(job, self.options, self.chunks)
        networks[0].config.grad_scale_func = self.optimizer.scale_loss
        self.scheduler = Schedules(job.optimizer, self.optimizer) if job.case.schedule else None
        self.use_layout(layout_of(Chunks(self.chunks), self.optimizer, pieces=pieces))
        self._checkpoints = (FsdpCheckpoints if fsdp else Checkpoints)(
            self.chunks, self.optimizer, self.options
        )
        self.placement = Placement(
            parallel_state.get_data_parallel_rank(),
            parallel_state.get_data_parallel_world_size(),
            holds_loss=networks[-1].post_process,
        )
        dtype = DTYPES[job.case.precision]
        summed_in = torch.float32 if self.options["grad_reduce_in_fp32"] else dtype
        self.recipe = Recipe(
            compute=dtype,
            reduction=summed_in,
            accumulation=summed_in,
            buffers=torch.float32,
            absent_buffers=frozenset(dict(plain.named_buffers())) - {ROTARY_BUFFER},
            unused="stepped",
            skips_nonfinite=dtype == torch.float16,
            schedules_skipped_steps=False,
        )

    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        self._run_schedule(micro_batches, forward_only=False)
        stepped, norm, _ = self.optimizer.step()
        if stepped and self.scheduler:
            self.scheduler.step()
        return norm

    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        with weights_gathered(self.chunks), contextlib.ExitStack() as stack:
            for chunk in self.chunks:
                stack.enter_context(evaluating(chunk))
            self._run_schedule(micro_batches, forward_only=True)
        return True

    def _run_schedule(self, micro_batches: Sequence[Batch], forward_only: bool) -> None:
        from megatron.core.pipeline_parallel import get_forward_backward_func

        samples, length = _tokens(micro_batches[0]).shape
        get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=[iter(micro_batches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(micro_batches),
            seq_length=length,
            micro_batch_size=samples,
            forward_only=forward_only,
        )

    def _forward(self, batches: Iterator[Batch], chunk: Any) -> tuple[Tensor, Any]:
        batch = next(batches)
        tokens = _tokens(batch)
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        hidden = (positions > positions[:, None])[None, None]

        def loss_of(logits: Tensor) -> tuple[Tensor, dict[str, Any]]:
            output = {"logits": logits[..., : self._vocabulary]}
            return self.job.objective.of_output(output, batch.label), {}

        return chunk(tokens, positions.expand_as(tokens), hidden), loss_of

    def save(self, directory: Path) -> None:
        if not self.options["fsdp"]:
            standins.install_writer_queue(self.job.env.device)
        with weights_gathered(self.chunks), self._helped():
            self._checkpoints.save(directory, self._schedule_state())

    def load(self, directory: Path) -> None:
        with self._helped():
            loaded = self._checkpoints.load(directory, self._schedule_state())
        if self.scheduler:
            self.scheduler.load_state_dict(loaded["schedule"])

    def load_weights(self, directory: Path) -> None:
        self._checkpoints.load_weights(directory)

    def _helped(self) -> contextlib.AbstractContextManager[None]:
        helps = self.help(self.job.case, self.job.traits)
        return mended(self.optimizer) if helps else contextlib.nullcontext()

    def _schedule_state(self) -> dict[str, Any]:
        return {"schedule": self.scheduler.state_dict()} if self.scheduler else {}


@torch.no_grad()
def _give_weights(networks: Sequence[Any], family: str, plain: torch.nn.Module) -> dict[Any, Any]:
    """Returns the pieces of each parameter."""
    from megatron.core import parallel_state

    weights = dict(plain.named_parameters(remove_duplicate=False))
    shared_by = (
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_expert_tensor_parallel_group(),
        parallel_state.get_expert_model_parallel_group(),
    )
    shapes = {name: weight.shape for name, weight in weights.items()}
    names = NameMap(family, shapes, *(Share(group.rank(), group.size()) for group in shared_by))
    pieces = pieces_of(networks, names)
    for parameter, own in pieces.items():
        parameter.zero_()  # a vocabulary's padding
        for piece in own:
            piece.fill(parameter, weights[piece.name])
    return pieces


def _tokens(batch: Batch) -> Tensor:
    return batch.data["input_ids"] if isinstance(batch.data, Mapping) else batch.data
