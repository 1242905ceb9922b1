"""What an adapter declares about its engine, from the engine's docs and never by version."""

from dataclasses import dataclass
from typing import Literal

import torch

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How the engine promises to compute. The truth and the DDP baseline follow it."""

    compute: torch.dtype
    # True: fp32 weights under torch.autocast. False: weights and inputs are cast to `compute`.
    autocast: bool = False
    reduction: torch.dtype  # gradients, between ranks
    accumulation: torch.dtype  # gradients, between micro-batches
    buffers: torch.dtype
    # The paths of modules whose weights and buffers are not cast, as FSDP leaves batch norm.
    fp32_modules: frozenset[str] = frozenset()
    masters: torch.dtype = torch.float32
    optimizer_state: torch.dtype = torch.float32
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

    @property
    def weights(self) -> torch.dtype:
        """The dtype of the weights that the forward pass reads."""
        return torch.float32 if self.autocast else self.compute

    def weights_of(self, name: str) -> torch.dtype:
        return torch.float32 if name.rpartition(".")[0] in self.fp32_modules else self.weights

    def buffers_of(self, name: str) -> torch.dtype:
        return torch.float32 if name.rpartition(".")[0] in self.fp32_modules else self.buffers


@dataclass(frozen=True, kw_only=True)
class CheckpointOffer:
    """What the engine's checkpoints can do, beside resuming from their own form."""

    forms: tuple[str, ...] = ()
    after_skip: bool = False  # it skips non-finite steps, so a save can follow one
    from_torch: bool = False  # the adapter has `load_plain`, and reads the optimizer whole
    weights_alone: bool = False  # the adapter has `load_weights`
    other_world_size: bool = False


@dataclass(frozen=True)
class Placement:
    """A rank's place in the engine's layout. Ranks of one `data_rank` get the same batches."""

    data_rank: int
    data_size: int
    holds_loss: bool = True  # false before a pipeline's last stage
