"""The events that one rank writes to the log, and the values in them.

Parameters go by their names in the plain model, without the wrappers of DDP, FSDP or the like.
A change to a field that an older reader would misread needs a new `log.FORMAT`.
"""

import re
from typing import Any, Literal, NamedTuple

import torch
from msgspec import Struct

from harness.causes import Cause
from harness.events.log import Event
from harness.judge.slices import Region
from harness.judge.trace import Fit
from harness.topology import Groups

# A tensor that trains and belongs to no module is named like `optimizer1.tensor2`.
NO_MODULE = "optimizer"
COPIES = "copies"  # the same for one that an optimizer steps in the place of parameters
INSIDE = "/"  # in the key of a tensor that is part of a quantized state
# A replay leaves these settings out. They ask for a GPU or a graph, and change only the rounding.
NOT_REPLAYED = ("capturable", "differentiable")
# The classes of torch.optim that step each element apart from the others.
ELEMENTWISE_CLASSES = (
    *("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD"),
    *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
)


def model_prefix(name: str) -> str:
    """What a parameter's name begins with, if it is of any model of the script but the first."""
    found = re.match(rf"(model|frozen|{NO_MODULE}|{COPIES})\d+\.", name)
    return found[0] if found else ""


def is_a_copy(name: str) -> bool:
    return name.startswith(COPIES) and bool(model_prefix(name))


def whole_name(name: str) -> str:
    """Of the tensor that a hand-written shard, such as `up.weight[16:32]`, is cut from."""
    return name.partition("[")[0]


class Part(Struct, frozen=True, omit_defaults=True):
    """One rank's slice of a tensor. Equal digests mean equal bits.

    Its values or its sketch may have been kept too, and a `TensorStore` gives them back.
    """

    region: Region
    digest: str
    dtype: torch.dtype
    has_values: bool = False
    inline: bytes | None = None  # the values, if they are too few for a file of their own
    sketch: "Part | None" = None
    read_as: torch.dtype | None = None  # of a working weight: what each use rounds it to


Parts = dict[str, Part]


class Gradient(Struct, frozen=True, omit_defaults=True):
    """One rank's slice of a gradient as the optimizer got it: clipped, and without a loss scale."""

    part: Part
    norm: float
    total: float  # the sum of its elements
    norm_rounding: float = 0.0  # by what share torch's fp32 norm of it is off
    summed_over: tuple[int, ...] = ()  # the ranks whose slices are yet to be added up, if any

    @property
    def is_partial(self) -> bool:
        return bool(self.summed_over)


class StateEntry(Struct, frozen=True, omit_defaults=True):
    """What an optimizer keeps under one key for one parameter: a number, or a tensor."""

    norm: float
    number: int | float | bool | None = None
    part: Part | None = None
    # Only of a tensor that is sharded as its parameter is. It adds up over the slices.
    projection: float | None = None
    # Of a tensor that stacks the states of several parameters of one shape: the norm of each.
    stacked: tuple[float, ...] = ()
    # If the optimizer keeps it for a flat copy or a shard: the digest of all that. So is `norm`.
    copys_digest: str = ""


# By parameter, and then by torch's key, such as exp_avg.
OptimizerState = dict[str, dict[str, StateEntry]]


class Batch(Struct, frozen=True, omit_defaults=True):
    """Where in its DataLoader a batch came from."""

    number: int  # among all batches that its process has drawn
    indices: list[int] | None  # None for a data set that is only iterated
    epoch: int
    shape: tuple[int, ...] = ()  # of its largest tensor, if it has any
    digest: str = ""  # of all its tensors
    ends_epoch: bool = False
    never_repeats: bool = False  # its sampler is known to give each sample once an epoch
    sampler_epoch: int | None = None  # what `set_epoch` has set, if its sampler has that


class Samples(Struct, frozen=True):
    """Enough of a model's input to recognise its rows in a batch of another size."""

    digests: tuple[frozenset[int], ...]  # of each row, with and without what may be padding
    projections: list[list[float]] | None  # of each row, if the input is floating point
    eps: float
    checksum: int  # of all values, whatever their order
    tokens: int | None  # that count for the loss
    shape: tuple[int, ...]
    # The checksum of each row. Those of a sequence's parts add up to that of the sequence.
    row_checksums: tuple[int, ...]
    row_starts: tuple[int, ...]  # the checksum of each row's first few values
    likely_padding: dict[int, int]  # the commonest values at its rows' ends, and their counts


class ForwardPass(Struct, frozen=True, omit_defaults=True):
    """A forward pass that a backward pass has followed."""

    digest: str  # of all its inputs
    micro_batch: int = 0  # its number in the step, counting those that no backward pass followed
    samples: Samples | None = None
    batch: Batch | None = None
    batch_norm: Literal["", "local", "synced"] = ""  # if it uses the batch's statistics
    random_state: str = ""  # a digest of the state after it, if it drew random numbers
    is_cleared: bool = False  # `zero_grad` ran between its backward pass and the step
    takes_activations: bool = False  # an input needs a gradient, as in a pipeline's later stages


class Sums(NamedTuple):
    """Of all the elements x of some tensors. They add up, however those are split or ordered."""

    elements: int
    values: float  # x
    sizes: float  # |x|
    squares: float  # x * x
    signed_squares: float  # x * |x|


class ModuleRun(Struct, frozen=True, omit_defaults=True, array_like=True):
    """All calls of one module in one step."""

    name: str
    kind: str  # the name of its class
    shares_input: bool = False  # with the module that has weights and ran just before or after it
    output: Sums | None = None  # of the first floating-point tensor that it returns
    output_gradient: Sums | None = None


# "noise" is drawn in a forward pass or between it and its backward pass, and "early noise" before.
KeptKind = Literal["batch", "early noise", "noise", "tensor"]


class Kept(Struct, frozen=True):
    """A tensor of the command's samples or noise, for a baseline that is to be given it."""

    kind: KeptKind
    number: int  # of the DataLoader's batch, or of the micro-batch in its step
    place: str  # by which the baseline knows its own
    part: Part
    meets_graph: bool  # and is not only used to compute another such tensor


class HandedOver(Struct, frozen=True, omit_defaults=True):
    """What a baseline has been given of the command's samples and noise, apart from indices."""

    kinds: frozenset[str] = frozenset()  # of `Kept`
    missed: str = ""  # the first thing that it could not be given
    is_guessed: bool = False  # how to pad or to join something


class Optimizer(Struct, frozen=True, omit_defaults=True):
    number: int  # in the order of their first steps
    name: str  # of its class
    device: str = "cpu"
    torch_class: str | None = None  # the class of torch.optim that it must behave as
    # Any other optimizer is the script's own code. This is a file in the tensor store that holds
    # its class and its attributes, and it is unpickled only inside a sandbox.
    pickled: Part | None = None
    tensor_settings: tuple[str, ...] = ()  # the settings that it keeps as tensors
    communicates: bool = False  # it is none of torch's, and has called a collective in a step
    # Where its gradients are. Those that it sets itself are read as its step ends.
    gradients: Literal["grad", "main_grad", "set_in_step", "unseen"] = "grad"


class ParamGroup(Struct, frozen=True, omit_defaults=True):
    optimizer: Optimizer
    index: int
    settings: dict[str, Any]  # such as lr and betas, as the step began
    changed_by_step: frozenset[str] = frozenset()  # the settings that the step itself changed
    is_of_copies: bool = False  # it holds copies, which were placed by their values
    is_guessed: bool = False  # its copies would fit other parameters too
    is_unfinished: bool = False  # the run ended before it showed what became of its weights


class Update(Struct, frozen=True, omit_defaults=True):
    """How far a slice's new weights are from those that torch's own optimizer gives."""

    error: float
    allowance: float
    noise: float
    fit: Fit  # of the move that was made, to the move that was due
    cause: Cause | None = None
    state_is_off: bool = False  # the weights are right, but a moment's norm is not


class Process(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a process trains, as far as is known by the step that this comes with."""

    world_size: int = 1
    groups: Groups = Groups()
    undecided: tuple[int, ...] = ()  # of those: tensor-parallel only if they read the same
    first_step: int = 1  # of its launch, or since it built a new optimizer
    is_new_launch: bool = True  # at `first_step`; otherwise it resumed within the process
    engines: tuple[str, ...] = ()
    engine_settings: tuple[dict[str, Any], ...] = ()  # the same, as a ledger names them
    asked_engines: dict[str, str] = {}  # with the config or flag that asks for each
    dtypes: frozenset[torch.dtype] = frozenset({torch.float32})
    uses_tf32: bool = False
    uses_cuda: bool = False
    had_dropout: bool = False
    compiles_functions: bool = False  # so its optimizer's step may be compiled
    vocabularies: tuple[int, ...] = ()  # of Megatron's language models, with their padding
    has_process_group: bool = False
    versions: dict[str, str] = {}
    trainer: str = ""
    stand_ins: tuple[str, ...] = ()
    python_path: list[str] = []
    start: str = ""  # the file in the run's folder that has its command line
    seeds: dict[str, Any] = {}  # the random states that it started with; only at its first step


class StepBegan(Event, frozen=True, kw_only=True):
    """What led up to a step. One `OptimizerStepped` follows for each optimizer that takes part."""

    step: int
    process: Process
    passes: list[ForwardPass] = []
    batches: list[Batch] = []  # all that its DataLoaders have yielded since the last step
    kept: list[Kept] = []
    handed_over: HandedOver | None = None
    losses: list[float] = []  # the scalars on which `backward` was called, with any loss scale
    # The weights that its first passes computed with. The first may have been a trial.
    working: list[Parts] = []
    first_names: dict[str, str] = {}  # by each name of a parameter; tied ones have several
    with_gradient: frozenset[str] = frozenset()
    buffers: Parts = {}  # only at the first step
    modules: list[ModuleRun] = []  # only at the first step, in the order in which their calls ended
    # From before the first pass. Of a baseline, only those that differed from the command's.
    initial_weights: Parts = {}
    loaded: frozenset[str] = frozenset()  # those of them that came through `load_state_dict`
    # A baseline's parameters that its script changed since the last step, and that were put back.
    altered: frozenset[str] = frozenset()
    # Of a baseline's parameters that may have a copy: their values before it was given others.
    left: Parts = {}


class OptimizerStepped(Event, frozen=True, kw_only=True):
    """Several optimizers that step with no pass between them have the same `step`."""

    step: int
    is_skipped: bool = False  # by a loss scaler
    groups: list[ParamGroup] = []
    group_of: dict[str, int] = {}  # for each parameter that was stepped, its place in `groups`
    before: Parts = {}  # the master weights
    after: Parts = {}
    gradients: dict[str, Gradient] = {}
    clip_factor: float | None = None  # if clipping was seen
    flat_norm_rounding: float = 0.0  # as a gradient's, of shards that hold several parameters
    state_before: OptimizerState = {}
    state_after: OptimizerState = {}
    updates: dict[str, Update] = {}  # of the slices that this rank replayed
    replay_error: str = ""
    # Parameters whose update can be replayed only on whole tensors. Their gradients are kept.
    to_replay_whole: frozenset[str] = frozenset()
    # The shapes of the tensors that the optimizer held in the place of whole parameters.
    shard_shapes: dict[str, tuple[int, ...]] = {}
    strays: int = 0  # tensors of the optimizer that have no gradient, and are in no model
    changed: Parts = {}  # a baseline's weights that are no longer those that it was given
    # If an optimizer steps copies: the model's weights that none holds, as the step began.
    copied: Parts = {}
    copy_names: frozenset[str] = frozenset()  # of the copies that are among the model's parameters


class StateRead(Event, frozen=True, kw_only=True):
    """The digests of an engine's state at one moment of a check."""

    step: int
    situation: str
    weights: Parts
    others: dict[str, Parts] = {}  # by a name such as "moments" or "loss scale"


class Noticed(Event, frozen=True):
    """The script does something of which nothing more is recorded yet."""

    feature: Literal["evaluation", "moving averages", "loss scale"]
