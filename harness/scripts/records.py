"""What a rank writes down of each optimizer step. Tensors are in blobs, named by their digests."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.judge.slices import Region

LOOSE = "optimizer"  # begins the name of a tensor that trains, and is in no module


def model_of(name: str) -> str:
    """What a parameter's name begins with, in any model of a script but the first."""
    found = re.match(rf"(model|frozen|{LOOSE})\d+\.", name)
    return found[0] if found else ""


class Part(NamedTuple):
    """A rank's slice of a tensor."""

    region: Region
    digest: str
    dtype: torch.dtype
    read_as: torch.dtype | None = None  # as a slice's
    is_summand: bool = False  # the tensor-parallel ranks' add up to the gradient


Parts = dict[str, Part]


class Kept(NamedTuple):
    """What an optimizer keeps under one key for one parameter."""

    value: Any  # a number or the like, or a `Part`
    norm: float = 0.0
    by_element: bool = False


State = dict[str, dict[str, Kept]]


class Draw(NamedTuple):
    """A batch of a data loader."""

    number: int  # among all that its process has drawn
    indices: Any  # None for a data set that is only iterated
    epoch: int
    ends_epoch: bool
    never_repeats: bool  # its sampler is known to give each sample once an epoch
    sampler_epoch: int | None = None  # what `set_epoch` has set, if its sampler has that


class Samples(NamedTuple):
    """Enough of a model's input to know its rows again, in a batch of another size."""

    keys: tuple[frozenset[int], ...]  # a row's digests, with and without what may be padding
    points: Tensor | None  # of real numbers: each row's projection
    eps: float
    bag: int  # a sum over all values, whatever their order
    tokens: int | None  # that count for the loss


@dataclass
class Pass:
    """A forward pass that a backward pass has followed."""

    digest: str  # of every input
    samples: Samples | None
    draw: Draw | None
    batch_norm: str = ""  # "own" or "synced", if it uses the batch's statistics
    random_state: str = ""  # after it, if it drew random numbers
    is_cleared: bool = False  # its gradient was, before the step


class Optimizer(NamedTuple):
    number: int  # in the order of their first steps
    name: str
    device: str
    stock: str | None  # the class of torch.optim that it must behave as
    pickled: bytes | None = None  # any other's class and attributes
    tensor_settings: tuple[str, ...] = ()  # the settings that it keeps as tensors


@dataclass(kw_only=True)
class Process:
    """What holds for all steps of one model in one process, as far as is known yet."""

    ranks: int
    first_step: int
    is_new_launch: bool  # or else it has built a new optimizer
    alike_ranks: tuple[int, ...]  # that share one replica with it, and so read the same samples
    engines: tuple[str, ...]
    engine_settings: tuple[dict[str, Any], ...]
    asked_engines: dict[str, str]  # with the config or flag that asks for each
    dtypes: frozenset[torch.dtype]
    uses_tf32: bool
    had_dropout: bool
    compiles_functions: bool  # so that its optimizer's step may be compiled
    uses_cuda: bool
    versions: dict[str, str]
    trainer: str
    stand_ins: tuple[str, ...]
    path: list[str]
    seeds: dict[str, Any]
    has_process_group: bool


@dataclass(kw_only=True)
class Opening:
    """What led up to a step."""

    process: Process
    passes: list[Pass]
    working: list[Parts]  # the weights that its first passes computed with
    first_names: dict[str, str] = field(default_factory=dict)  # by each name of a parameter
    buffers: Parts = field(default_factory=dict)  # at the first step
    with_gradient: set[str] = field(default_factory=set)
    clip_factor: float | None = None  # if clipping was seen
    # A baseline's parameters that its script has changed since the last step.
    altered: set[str] = field(default_factory=set)
    # From before the first pass. Of a baseline that is given the command's, those that differed.
    initial_weights: Parts = field(default_factory=dict)
    loaded: set[str] = field(default_factory=set)  # of those, the ones from `load_state_dict`


@dataclass(kw_only=True)
class Record:
    """One optimizer's step on one rank. Several with no pass between them are one step."""

    step: int
    rank: int
    is_skipped: bool = False
    opening: Opening | None = None
    optimizers: dict[str, Optimizer] = field(default_factory=dict)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    groups: dict[str, int] = field(default_factory=dict)
    self_set: set[str] = field(default_factory=set)  # the settings that the step itself changed
    before: Parts = field(default_factory=dict)
    gradients: Parts = field(default_factory=dict)
    after: Parts = field(default_factory=dict)
    state_before: State = field(default_factory=dict)  # with blobs, if the last step left another
    state_after: State = field(default_factory=dict)
    shards: dict[str, tuple[int, ...]] = field(default_factory=dict)  # as `WholeStep` has them
    strays: int = 0  # tensors of the optimizer that have no gradient, and are in no model
    changed: Parts = field(default_factory=dict)  # a baseline's weights, since it was given them
