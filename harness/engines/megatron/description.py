"""Where each parameter of a Megatron network lies in the same network on one rank.

Megatron describes its shards for its checkpoints, in `sharded_state_dict`, and that needs no other
rank. It gives each parameter's whole shape, this rank's offset in it, the number of an expert, and
the weight that a copy on another stage is tied to. A parameter that fuses several, as the gate and
the up projection of a gated MLP, is described by a function that takes it apart. That function is
given a tensor that holds its own indices, and shows in this way where each part came from.

Names are those of the modules, and not the checkpoint's keys, which stack and rename the layers.
Megatron counts layers and experts from 0 on each rank, and here they get their global numbers.

What Megatron does not describe, or cannot know, is reported as this rank has it. Such tensors are
placed after the run, as those of hand-written parallelism are.
"""

import contextlib
import re
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from harness.engines.layout_protocol import Unreadable, is_instance
from harness.judge.slices import Region

_LAYERS, _TE = "megatron.core.tensor_parallel.layers", "megatron.core.extensions.transformer_engine"
MODULE = "megatron.core.transformer.module", "MegatronModule"
EMBEDDING = _LAYERS, "VocabParallelEmbedding"
COLUMN_PARALLEL = [
    (_LAYERS, "ColumnParallelLinear"),
    (_TE, "TEColumnParallelLinear"),
    (_TE, "TELayerNormColumnParallelLinear"),
]
ROW_PARALLEL = [(_LAYERS, "RowParallelLinear"), (_TE, "TERowParallelLinear")]

_MAPPING = "megatron.core.dist_checkpointing.mapping"
# SequentialMLP has a module for each expert, and Transformer Engine's grouped layers a parameter.
_EXPERT_NUMBER = re.compile(r"(?<=local_experts\.)\d+|(?<=\.weight)\d+$|(?<=\.bias)\d+$")


class Placed(NamedTuple):
    name: str  # on one rank
    region: Region


class Description(NamedTuple):
    """Both are keyed by what `named_parameters` and `named_modules` give on this rank."""

    parameters: dict[str, Placed]
    paths: dict[str, str]  # of the modules, on one rank


_descriptions = weakref.WeakKeyDictionary[nn.Module, Description]()


def description_of(network: nn.Module) -> Description:
    """It is worked out once. Under Megatron-FSDP, that must be before the network is wrapped."""
    known = _descriptions.get(network)
    if known is None or known.parameters.keys() != dict(network.named_parameters()).keys():
        known = _descriptions[network] = _describe(network)
    return known


def _describe(network: nn.Module) -> Description:
    paths = dict(_global_paths(network, "", ""))
    notes: dict[int, list[tuple[str, Any]]] = {}
    for path, note in _notes_in(network, "", is_covered=False):
        notes.setdefault(id(note.data), []).append((path, note))

    for parameter in _perhaps_fused(network, asked={found[0][0] for found in notes.values()}):
        notes.pop(id(parameter), None)

    parameters = {}
    for local_name, parameter in network.named_parameters():
        path, _, attribute = local_name.rpartition(".")
        name, region = _joined(paths[path], attribute), Region.whole(parameter.shape)
        if found := notes.get(id(parameter)):
            asked_path, outermost = found[0]
            name = _with_expert_number(name, outermost)
            if getattr(parameter, "shared", False):  # a later stage's copy of the embedding
                name = _joined(paths[asked_path], outermost.key)
            for _, note in found:
                region = _region_of(local_name, parameter, note)
                if not region.is_whole:
                    break
        if region.size != parameter.numel():
            raise Unreadable(f"{local_name} has not the size that Megatron's description gives it")
        parameters[local_name] = Placed(name, region)
    return Description(parameters, paths)


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _global_paths(module: nn.Module, path: str, global_path: str) -> Iterator[tuple[str, str]]:
    yield path, global_path
    offset = _layer_offset(module)
    for key, child in module.named_children():
        global_key = str(int(key) + offset) if offset else key
        yield from _global_paths(child, _joined(path, key), _joined(global_path, global_key))


def _layer_offset(module: nn.Module) -> int:
    """How many layers come before those of a list. Each knows its own number, counted from 1."""
    if not isinstance(module, nn.ModuleList) or not len(module):
        return 0
    numbers = [getattr(layer, "layer_number", None) for layer in module]
    first = numbers[0]
    if not isinstance(first, int) or numbers != list(range(first, first + len(numbers))):
        return 0
    return max(first - 1, 0)


def _with_expert_number(name: str, note: Any) -> str:
    """A checkpoint stacks the experts along an axis of their own, before those of the tensor."""
    if not _EXPERT_NUMBER.search(name):
        return name
    shard = _shards_of(note, torch.empty(note.data.shape, device="meta"))[0]
    if not shard.prepend_axis_num:
        return name
    return _EXPERT_NUMBER.sub(str(shard.global_offset[shard.prepend_axis_num - 1]), name, count=1)


# Asking the modules.


def _notes_in(module: nn.Module, path: str, is_covered: bool) -> Iterator[tuple[str, Any]]:
    """Each `ShardedTensor` or factory of one, with the path of the module that was asked.

    Megatron's modules ask their children, but take all that lies in a container of torch's, or in
    a script's own module, for replicated. So whatever lies in one of those is asked again.
    """
    notes = None if is_covered else _ask(module)
    yield from ((path, note) for note in notes or ())
    covers = hasattr(module, "sharded_state_dict") and (is_covered or notes is not None)
    for key, child in module.named_children():
        yield from _notes_in(child, _joined(path, key), covers)


def _ask(module: Any) -> list[Any] | None:
    """None if it cannot tell, as one of Megatron's cannot if it was built from plain layers."""
    with contextlib.suppress(Exception):
        # The group of replicas only decides which rank would save a shard.
        metadata = {"non_homogeneous_layers": True, "dp_cp_group": torch.distributed.group.WORLD}
        notes = module.sharded_state_dict(metadata=metadata).values()
        kinds = ("ShardedTensor", "ShardedTensorFactory")
        return [note for note in notes if any(is_instance(note, _MAPPING, k) for k in kinds)]
    return None


def _shards_of(note: Any, values: torch.Tensor) -> list[Any]:
    """The `ShardedTensor`s that a parameter with these values would be saved as."""
    if is_instance(note, _MAPPING, "ShardedTensor"):
        return [note]
    built = note.build_fn(note.key, values, note.replica_id, None)
    return built if isinstance(built, list) else [built]


# From Megatron's notes to regions.


def _region_of(name: str, parameter: Any, note: Any) -> Region:
    if is_instance(note, _MAPPING, "ShardedTensor"):
        shape, kept = _box_of(note)
        dimension, stride = getattr(parameter, "partition_dim", -1), _stride_of(parameter)
        if stride > 1 and dimension >= 0:  # checkpoints know nothing of strides
            (run,) = kept[dimension]
            kept[dimension] = _strided(run, shape[dimension], stride)
        return Region.box(shape, kept)

    indices = torch.arange(parameter.numel(), dtype=torch.int32, device="cpu")
    shards = _shards_of(note, indices.view(parameter.shape))
    # The checkpoint has grouped experts as linear layers, which is the transpose of how they lie.
    for is_transposed in (False, True)[: min(shards[0].data.ndim, 2)]:
        parts = [shard.data.mT if is_transposed else shard.data for shard in shards]
        for dimension in range(parts[0].ndim):
            with contextlib.suppress(RuntimeError):  # they cannot be joined along this one
                if torch.equal(torch.cat(parts, dimension).flatten(), indices):
                    return _fused_region(shards, dimension, is_transposed)
    raise Unreadable(f"Megatron describes {name} by parts that do not lie side by side in it")


def _box_of(shard: Any, is_transposed: bool = False) -> tuple[list[int], dict[int, list[range]]]:
    """The whole shape, and the indices that the shard has along each dimension."""
    shape = list(shard.global_shape[shard.prepend_axis_num :])
    starts = shard.global_offset[shard.prepend_axis_num :]
    runs = [range(at, at + size) for at, size in zip(starts, shard.local_shape, strict=True)]
    if is_transposed:
        shape[-2:], runs[-2:] = shape[:-3:-1], runs[:-3:-1]
    return shape, {dimension: [run] for dimension, run in enumerate(runs)}


def _fused_region(shards: Sequence[Any], dimension: int, is_transposed: bool) -> Region:
    """Shards with one key are of one tensor. On one rank, those tensors lie side by side too."""
    starts: dict[str, int] = {}
    length, runs = 0, []
    for shard in shards:
        shape, kept = _box_of(shard, is_transposed)
        if shard.key not in starts:
            starts[shard.key] = length
            length += shape[dimension]
        (run,) = kept[dimension]
        runs.append(range(starts[shard.key] + run.start, starts[shard.key] + run.stop))
    shape[dimension], kept[dimension] = length, runs
    return Region.box(shape, kept)


def _stride_of(parameter: Any) -> int:
    return getattr(parameter, "partition_stride", 1)


def _strided(run: range, length: int, stride: int) -> list[range]:
    """With a stride, a dimension has that many blocks, and a rank has its share of each."""
    starts = [block * length // stride + run.start // stride for block in range(stride)]
    return [range(start, start + len(run) // stride) for start in starts]


# Where the description cannot be trusted.


def _perhaps_fused(network: nn.Module, asked: Collection[str]) -> Iterator[object]:
    """The parameters of column-parallel layers that no module of Megatron's has answered for.

    A layer whose output each rank cuts into queries, keys and values is interleaved, and does not
    know it. One that is just as wide as the next row-parallel layer is not cut up.
    """
    for path, parent in network.named_modules():
        children: dict[str, Any] = dict(parent.named_children())
        for index, (key, layer) in enumerate(children.items()):
            if not _is_any(layer, COLUMN_PARALLEL) or getattr(layer, "gather_output", False):
                continue
            if _is_megatrons(parent) and _joined(path, key) not in asked:
                continue
            if layer.weight is None or _stride_of(layer.weight) > 1:
                continue
            rows = [row for row in list(children.values())[index:] if _is_any(row, ROW_PARALLEL)]
            if not rows or rows[0].weight.shape[1] != layer.weight.shape[0]:
                yield from (layer.weight, layer.bias)


def _is_megatrons(module: nn.Module) -> bool:
    """Or a subclass of one of them, other than of the base that all modules have."""
    homes = {kind.__module__ for kind in type(module).__mro__} - {MODULE[0]}
    return any(home.startswith("megatron.core.") for home in homes)


def _is_any(module: nn.Module, kinds: Sequence[tuple[str, str]]) -> bool:
    return any(is_instance(module, *kind) for kind in kinds)
