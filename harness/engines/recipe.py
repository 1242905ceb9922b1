"""What an engine promises, taken from its docs and never by version."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import dtype


def _fp32() -> dtype:
    import torch  # only here, since declarations import this module

    return torch.float32


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How the engine promises to compute. The truth and the DDP baseline follow it."""

    compute: dtype
    # True: fp32 weights under torch.autocast. False: weights and inputs are cast to `compute`.
    autocast: bool = False
    reduction: dtype  # gradients, between ranks
    accumulation: dtype  # gradients, between micro-batches
    buffers: dtype
    # The paths of modules whose weights and buffers are not cast, as FSDP leaves batch norm.
    fp32_modules: frozenset[str] = frozenset()
    # The model's frozen 16-bit parameters. They stay so unless the engine casts its weights.
    frozen_dtypes: frozenset[tuple[str, dtype]] = frozenset()
    # The buffers that are made in `weights`, whatever `buffers` says.
    buffers_like_weights: frozenset[str] = frozenset()
    # The model's constant buffers that an engine with a network of its own has no use for.
    absent_buffers: frozenset[str] = frozenset()
    masters: dtype = field(default_factory=_fp32)
    optimizer_state: dtype = field(default_factory=_fp32)
    # True: rank 0's buffers replace the others' before a forward pass, as in DDP.
    broadcasts_buffers: bool = False
    # A parameter that no rank used is left alone as in DDP, or stepped with a zero gradient.
    # "either" is for engines where that depends on which tensors share its flat buffer.
    unused: Literal["untouched", "stepped", "either"] = "untouched"
    skips_nonfinite: bool = False
    # Whether the learning-rate schedule advances on a skipped step.
    schedules_skipped_steps: bool = True
    # True if a new engine's first steps sum over the ranks in another order than later ones, as
    # DDP's do until it has rebuilt its buckets. From three ranks on, that changes the last bit.
    rebuilds_buckets: bool = False
    # True if a new engine's first step rounds otherwise than later ones, on any number of ranks.
    warms_up: bool = False

    @property
    def weights(self) -> dtype:
        """The dtype of the weights that the forward pass reads."""
        return _fp32() if self.autocast else self.compute

    def weights_of(self, name: str) -> dtype:
        cast = _fp32() if name.rpartition(".")[0] in self.fp32_modules else self.weights
        return dict(self.frozen_dtypes).get(name, cast) if cast == _fp32() else cast

    @property
    def coarsest(self) -> dtype:
        """Of those that the forward pass computes in."""
        import torch

        used = {self.compute, *(self.weights_of(name) for name, _ in self.frozen_dtypes)}
        return max(used, key=lambda each: torch.finfo(each).eps)

    def buffers_of(self, name: str) -> dtype:
        if name in self.buffers_like_weights:
            return self.weights
        return _fp32() if name.rpartition(".")[0] in self.fp32_modules else self.buffers


@dataclass(frozen=True, kw_only=True)
class CheckpointOffer:
    """What the engine's checkpoints can do, beside resuming from their own form."""

    forms: tuple[str, ...] = ()
    after_skip: bool = False  # it skips non-finite steps, so a save can follow one
    from_torch: bool = False  # the driver has `load_plain`, and reads the optimizer whole
    weights_alone: bool = False  # the driver has `load_weights`
    other_world_size: bool = False
    generators: bool = False  # it holds each rank's, so that dropout's stream goes on


@dataclass(frozen=True)
class Placement:
    """Which batches a rank is dealt. Ranks of one `data_rank` get the same ones.

    A driver takes this from the library's own sampler or data-parallel group, as a user would, and
    not from `Topology`: a library that deals its batches wrongly must be seen to diverge.
    """

    data_rank: int
    data_size: int
    holds_loss: bool = True  # false before a pipeline's last stage
