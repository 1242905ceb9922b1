"""DeepSpeed's flat buffers, in every stage.

DeepSpeed's own readers will not do. GatheredParameters partitions again on leaving, which
rebuilds hpZ's secondary copy, and the safe_get functions cost a collective for each tensor,
give no step count and do not serve stage 0.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.engines.deepspeed.model_parallel import WholeModel
from harness.engines.layout_protocol import is_instance
from harness.engines.reader import Given, Held, ModelReader, OptimizerState, Span, by_first_name
from harness.judge.slices import Slice

_STAGE_3 = ("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3")
_STAGES_1_AND_2 = ("deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer")
_UNFUSED_FP16 = ("deepspeed.runtime.fp16.unfused_optimizer", "FP16_UnfusedOptimizer")


class DeepSpeedReader(ModelReader):
    def __init__(
        self, whole: WholeModel, optimizer: Any, scaler: torch.amp.GradScaler | None = None
    ) -> None:
        """`optimizer` is the one that DeepSpeed made."""
        super().__init__(whole.part, getattr(optimizer, "optimizer", optimizer), scaler)
        self._whole, self._wrapper = whole, optimizer
        if whole.has_other_names:
            self.modules = by_first_name(whole.modules())
            self.parameters = by_first_name(self.every_name())
        self._names = {id(parameter): name for name, parameter in self.parameters.items()}

    def every_name(self) -> Iterable[tuple[str, Any]]:
        return self._whole.parameters() if self._whole.has_other_names else super().every_name()

    def spans(self) -> Iterator[Span]:
        wrapper = self._wrapper
        if is_instance(wrapper, *_STAGE_3):
            return self._stage_3_spans(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat)
        if is_instance(wrapper, *_STAGES_1_AND_2):
            flats, partitions = wrapper.bit16_groups_flat, wrapper.single_partition_of_fp32_groups
            return self._flat_spans(wrapper.bit16_groups, flats, partitions, _places_in(wrapper))
        if is_instance(wrapper, "deepspeed.runtime.bf16_optimizer", "BF16_Optimizer"):
            flats, partitions = wrapper.bf16_groups_flat, wrapper.fp32_groups_flat_partition
            return self._flat_spans(wrapper.bf16_groups, flats, partitions, _places_in(wrapper))
        if is_instance(wrapper, *_UNFUSED_FP16):
            return self._whole_spans(wrapper.fp16_groups, wrapper.fp32_groups)
        if is_instance(wrapper, "deepspeed.runtime.fp16.fused_optimizer", "FP16_Optimizer"):
            flats, masters = wrapper.fp16_groups_flat, wrapper.fp32_groups_flat
            return self._flat_spans(wrapper.fp16_groups, flats, masters, places=[0] * len(flats))
        groups = [group["params"] for group in wrapper.param_groups]
        return self._whole_spans(groups, groups)

    def gradients(self, optimizer: torch.optim.Optimizer) -> Mapping[str, Given]:
        """Not those for Muon in a flat partition, where its update has taken their place."""
        return {
            name: given
            for name, given in super().gradients(optimizer).items()
            if len(given.stepped_shape) > 1 or not getattr(self.parameters[name], "use_muon", False)
        }

    def optimizer_state(self) -> OptimizerState:
        state = super().optimizer_state()
        counts, momenta = self._shared_counts(), self._whole_momenta()
        for span in self.spans() if counts or momenta else ():
            if span.name in state and id(span.stepped) in counts:
                state[span.name]["step"] = counts[id(span.stepped)]
            if span.name in momenta:
                held = self._whole.region_of(self.parameters[span.name])
                start = span.region.span.start - held.span.start
                momentum = Slice.within(span.region, momenta[span.name], start)
                state[span.name]["momentum_buffer"] = momentum
        for name, moments in state.items():
            mean = moments.get("momentum_buffer")
            # ZeRO keeps Muon's in 16 bits, and loads it in fp32 with the same values.
            if isinstance(mean, Slice) and getattr(self.parameters[name], "use_muon", False):
                moments["momentum_buffer"] = mean._replace(values=mean.values.float())
        return state

    def _shared_counts(self) -> dict[int, int]:
        """FusedAdam steps a whole group by the count of its last tensor, and raises no other."""
        adam = getattr(self.optimizer, "aux_optimizer", self.optimizer)
        if not is_instance(adam, "deepspeed.ops.adam.fused_adam", "FusedAdam"):
            return {}
        return {
            id(tensor): adam.state.get(group["params"][-1], {}).get("step", 0)
            for group in adam.param_groups
            for tensor in group["params"]
        }

    def _whole_momenta(self) -> dict[str, Tensor]:
        """Stages 1 and 2 keep all of Muon's for each matrix that reaches into the partition."""
        wrapper = self._wrapper
        momenta: dict[str, Tensor] = {}
        if not is_instance(wrapper, *_STAGES_1_AND_2) or wrapper.cpu_offload:
            return {}
        partitions = wrapper.single_partition_of_fp32_groups
        for matrices, partition in zip(wrapper.params_in_partition, partitions, strict=True):
            flat = self.optimizer.state.get(partition, {}).get("momentum_buffer")
            sizes = [matrix.numel() for matrix in matrices if getattr(matrix, "use_muon", False)]
            if flat is not None and sizes and sum(sizes) == len(flat):
                names = (self._names.get(id(matrix), "") for matrix in matrices)
                momenta |= dict(zip(names, flat.split(sizes), strict=True))
        return momenta

    def stored(self, name: str, parameter: Any) -> Tensor | Slice:
        if hasattr(parameter, "ds_tensor"):
            return self._share(parameter, parameter.ds_tensor, _stage_3_place(parameter))
        if self._whole.is_cut(parameter):
            return Slice.within(self._whole.region_of(parameter), parameter)
        return parameter

    def working_weights(self) -> Held:
        return {name: self._copy_in_use(p) or self.stored(name, p) for name, p in self.every_name()}

    def loss_scale(self) -> float:
        if self.scaler:
            return self.scaler.get_scale()
        return float(getattr(self._wrapper, "loss_scale", None) or 1.0)

    def _copy_in_use(self, parameter: Any) -> Slice | None:
        """What stage 3 has gathered already, or else hpZ's secondary copy, if there is either."""
        if not hasattr(parameter, "ds_tensor"):
            return None
        if parameter.ds_status.name == "AVAILABLE":
            copy = Slice.within(self._whole.region_of(parameter), parameter)
        elif (secondary := parameter.ds_secondary_tensor) is not None:
            place = dist.get_rank() % self._wrapper.zero_hpz_partition_size
            copy = self._share(parameter, secondary, place)
        else:
            return None
        # Under autocast a fetch rounds, so a copy that is merely rounded fetches the same.
        return copy._replace(read_as=getattr(parameter, "comm_dtype", None))

    def _span(self, parameter: Any, stepped: Tensor, start: int, length: int, at: int) -> Span:
        held = self._whole.region_of(parameter)
        return Span(self._names[id(parameter)], held.part(start, length), stepped, at)

    def _share(self, parameter: Any, shard: Tensor, place: int) -> Slice:
        held = self._whole.region_of(parameter)
        return Slice.within(held.part(place * shard.numel(), shard.numel()), shard)

    def _whole_spans(self, groups: list[list[Any]], masters: list[list[Any]]) -> Iterator[Span]:
        for group, group_masters in zip(groups, masters, strict=True):
            for parameter, master in zip(group, group_masters, strict=True):
                if self._whole.includes(parameter):
                    yield self._span(parameter, master, 0, parameter.numel(), 0)

    def _flat_spans(
        self,
        groups: list[list[Tensor]],
        flats: list[Tensor],
        partitions: list[Tensor],
        places: Sequence[int],
    ) -> Iterator[Span]:
        """Each parameter is a view of its group's flat buffer, which the ranks split evenly."""
        for group, flat, partition, place in zip(groups, flats, partitions, places, strict=True):
            for parameter in group:
                # From the view itself, which holds under any reordering and padding.
                begin = (parameter.data_ptr() - flat.data_ptr()) // flat.element_size()
                begin -= place * len(partition)
                first, last = max(begin, 0), min(begin + parameter.numel(), len(partition))
                if first < last and self._whole.includes(parameter):
                    yield self._span(parameter, partition, first - begin, last - first, first)

    def _stage_3_spans(self, groups: list[list[Any]], partitions: list[Tensor]) -> Iterator[Span]:
        """Each parameter is split evenly, and a rank lays its shares of a sub-group end to end."""
        for sub_group, partition in zip(groups, partitions, strict=True):
            offset = 0
            for parameter in sub_group:
                length = parameter.partition_numel()
                start = _stage_3_place(parameter) * length
                yield self._span(parameter, partition, start, length, offset)
                offset += length


def _places_in(optimizer: Any) -> list[int]:
    """This rank's partition of each group. Experts are split among their own replicas alone."""
    return [dist.get_rank(group) for group in optimizer.real_dp_process_group]


def _stage_3_place(parameter: Any) -> int:
    return dist.get_rank(parameter.ds_process_group)
