"""Where a rank's parameters lie in the whole model, under DeepSpeed's model parallelism.

The whole model is the one that the same script builds on one rank. A pipeline's layers keep their
numbers in it, but its tied layers are kept under a key. An MoE layer numbers its experts from zero
on each rank. AutoTP and AutoEP leave on each weight that they cut what a checkpoint needs to join
it again. Layers that the script cuts itself, for an `mpu`, say nothing, and are placed by value.
"""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import nn

from harness.engines.layout_protocol import LiveModel, is_instance
from harness.judge.slices import Region

_AUTOTP = "deepspeed.module_inject.layers"
# These describe their weight as if it were a Linear's, and it is a transposed Conv1D's.
_MISDESCRIBED = ("Conv_LinearALlreduce", "conv_LinearLayer")

# By PipelineModule, the ids of those weights of its tied layers that no backward pass has reached.
# The watcher keeps it, from a pipeline's first step on.
unreached_tied_weights: WeakKeyDictionary[nn.Module, set[int]] = WeakKeyDictionary()


def pipeline_modules(model: LiveModel) -> list[Any]:
    return model.instances_of("deepspeed.runtime.pipe.module", "PipelineModule")


def moe_layers(model: LiveModel) -> list[Any]:
    return model.instances_of("deepspeed.moe.sharded_moe", "MOELayer")


def autoep_layers(model: LiveModel) -> list[Any]:
    return model.instances_of("deepspeed.module_inject.auto_ep_layer", "AutoEPMoELayer")


class WholeModel:
    """Gives the names and the regions that this rank's part of a model has in the whole."""

    def __init__(self, model: LiveModel, part: nn.Module) -> None:
        """`part` is the module inside the engine."""
        self.part = part
        # By id, the keys of the modules that have others in the whole model.
        self._keys: dict[int, list[str]] = {}
        # By the id of a weight of a layer that runs on several stages, its names.
        self._tied_names: dict[int, list[str]] = {}
        self._left_out: set[int] = set()
        self._regions: dict[int, Region] = {}
        self._tied_holder: nn.Module | None = None
        if part in pipeline_modules(model):
            self._number_tied_layers(part)
        for layer in moe_layers(model):
            self._number_experts(layer)
        for layer in model.instances_of(_AUTOTP, "TensorParallel_Layer"):
            self._place_autotp_shards(layer)
        for layer in autoep_layers(model):
            self._place_autoep_shards(layer)

    @property
    def has_other_names(self) -> bool:
        return bool(self._keys)

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """This rank's, each under every one of its paths."""
        return self._modules_in(self.part, path="")

    def parameters(self) -> Iterator[tuple[str, Any]]:
        """This rank's, each under every one of its names."""
        for path, module in self.modules():
            for key, parameter in module._parameters.items():
                if parameter is None or id(parameter) in self._left_out:
                    continue
                name = f"{path}.{key}".lstrip(".")
                yield from ((n, parameter) for n in self._tied_names.get(id(parameter), [name]))

    def region_of(self, parameter: Any) -> Region:
        """What this rank's module holds of a parameter, when ZeRO has gathered it."""
        return self._regions.get(id(parameter)) or Region.whole(_shape_of(parameter))

    def includes(self, parameter: Any) -> bool:
        return id(parameter) not in self._left_out

    def is_cut(self, parameter: Any) -> bool:
        return id(parameter) in self._regions

    def _modules_in(self, module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
        yield path, module
        for key, child in module._modules.items():
            if child is self._tied_holder and child is not None:
                members = [(k, tied) for tied in child.children() for k in self._keys[id(tied)]]
            elif child is not None:
                members = [(k, child) for k in self._keys.get(id(child), [key])]
            else:
                continue
            for member_key, member in members:
                yield from self._modules_in(member, f"{path}.{member_key}".lstrip("."))

    def _number_tied_layers(self, pipeline: Any) -> None:
        """A tied layer goes by the number of each place where it runs, as in an nn.Sequential.

        Each of its stages has all its weights, but they sum the gradients only of those in its
        `tied_weight_attr`. Any other should be used on one stage alone, as position embeddings are.
        The copy that is used goes by its own place first, and the others are no part of the model.
        """
        self._tied_holder = pipeline.tied_modules
        unreached = unreached_tied_weights.get(pipeline, set())
        for key, layer in pipeline.tied_modules.items():
            places = [
                index
                for index, spec in enumerate(pipeline._layer_specs)
                if is_instance(spec, "deepspeed.runtime.pipe.module", "TiedLayerSpec")
                and spec.key == key
            ]
            here = [index for index in places if pipeline.stage_owner(index) == pipeline.stage_id]
            self._keys[id(layer)] = [str(index) for index in here]
            if here == places:
                continue
            summed = {id(operator.attrgetter(a)(layer)) for a in pipeline.tied_weight_attrs[key]}
            for name, parameter in layer.named_parameters():
                order = [places[0], *here] if id(parameter) in summed else [*here, places[0]]
                # No gradient tells which copy of a frozen weight is used, so all are kept apart.
                if id(parameter) in summed or parameter.requires_grad:
                    self._tied_names[id(parameter)] = [f"{index}.{name}" for index in order]
            self._left_out |= unreached.intersection(map(id, layer.parameters())) - summed

    def _number_experts(self, layer: Any) -> None:
        experts = getattr(layer.experts, "deepspeed_experts", ())
        first = dist.get_rank(layer.ep_group) * len(experts) if layer.ep_size > 1 else 0
        for number, expert in enumerate(experts, start=first):
            self._keys[id(expert)] = [str(number)]

    def _place_autotp_shards(self, layer: Any) -> None:
        if any(is_instance(layer, _AUTOTP, name) for name in _MISDESCRIBED):
            return
        for parameter in layer.parameters(recurse=False):
            description = getattr(parameter, "ds_autotp_universal_checkpoint_meta", None)
            if description and layer.tp_world_size > 1:
                region = autotp_region(description, layer.tp_index)
                if region and region.size == math.prod(_shape_of(parameter)):
                    self._regions[id(parameter)] = region

    def _place_autoep_shards(self, layer: Any) -> None:
        """Each of its weights stacks those of this rank's experts along the first dimension."""
        first = layer.ep_rank * layer.num_local_experts
        for parameter in layer.experts.parameters():
            experts, *rest = _shape_of(parameter)
            if experts == layer.num_local_experts < layer.num_experts:
                kept = {0: [range(first, first + experts)]}
                self._regions[id(parameter)] = Region.box([layer.num_experts, *rest], kept)


def autotp_region(description: Mapping[str, Any], rank: int) -> Region | None:
    """Returns None for a weight that is not cut, or not in a way that its description gives.

    AutoTP views a weight in a logical shape, which may split its rows into several dimensions, as
    (heads, 3 * head size, inputs). Along one dimension lie one or more fused layers, such as Q, K
    and V, and each rank takes a stretch of each.
    """
    dimension, shape = description["partition_dim"], description["original_shape"]
    widths: Sequence[Sequence[int]] | None = description.get("sub_param_shard_widths")
    if not widths and description.get("partition_sizes"):
        widths = [description["partition_sizes"]]
    if dimension is None or not widths:
        return None

    stretches, layer_start = [], 0
    for widths_by_rank in widths:
        start = layer_start + sum(widths_by_rank[:rank])
        stretches.append(range(start, start + widths_by_rank[rank]))
        layer_start += sum(widths_by_rank)

    logical = description["logical_shape"]
    if tuple(logical) == tuple(shape):
        return Region.box(shape, {dimension: stretches})
    if len(shape) == 2 and dimension == len(logical) - 1:
        return Region.box(shape, {1: stretches})
    repeats = math.prod(logical[:dimension])
    rows_per_index = shape[0] // (repeats * logical[dimension])
    starts = [repeat * logical[dimension] for repeat in range(repeats)]
    rows = [
        range((start + stretch.start) * rows_per_index, (start + stretch.stop) * rows_per_index)
        for start in starts
        for stretch in stretches
    ]
    return Region.box(shape, {0: rows})


def _shape_of(parameter: Any) -> Sequence[int]:
    """Stage 3 leaves a parameter empty between its uses."""
    return getattr(parameter, "ds_shape", parameter.shape)
