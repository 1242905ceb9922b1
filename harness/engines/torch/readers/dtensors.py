"""DTensor shards, as FSDP2 and torch's tensor parallelism lay them out."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from harness.engines.layout_protocol import Unreadable
from harness.engines.reader import ModelReader, ShardEnds, Span
from harness.engines.torch.readers.placements import (
    is_dtensor,
    is_shard,
    region_in,
    region_of,
    spec_of,
)
from harness.judge.slices import Region, Slice, local


def fsdp_groups(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        if hasattr(module, "_get_fsdp_state"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            groups = getattr(state, "_fsdp_param_groups", None)
            yield from filter(None, [state._fsdp_param_group] if groups is None else groups)


def spec_before_fsdp(managed: Any) -> Any:
    """Of a parameter that FSDP2 manages: how it lay before, or None if it was a plain tensor."""
    return getattr(managed, "_unsharded_dtensor_spec", None) or getattr(managed, "_tp_spec", None)


def _fsdp_axes(managed: Any) -> list[int]:
    """FSDP2's shard comes first in a parameter's mesh, after any dimensions that replicate it."""
    placements = managed.sharded_param.placements
    shards = [axis for axis, placement in enumerate(placements) if is_shard(placement)]
    return shards[:1] if hasattr(managed.mesh_info, "shard_mesh_rank") else []


def parameters_under_ddp(module: nn.Module) -> dict[str, Any]:
    """Those of the module's own that DDP has taken out of it.

    DDP steps a DTensor's local part as a plain parameter. In the first forward pass it replaces
    that parameter by an attribute, a DTensor that is computed from it.
    """
    found = {}
    for name, value in vars(module).items():
        if is_dtensor(value) and value.grad_fn is not None:
            source = getattr(value.grad_fn.next_functions[0][0], "variable", None)
            if hasattr(source, "_st_info"):
                found[name] = source
    return found


class DTensorReader(ModelReader):
    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        scaler: torch.amp.GradScaler | None = None,
        has_ddp: bool = False,
    ) -> None:
        super().__init__(model, optimizer, scaler)
        self._taken_by_ddp = {
            f"{path}.{name}".lstrip("."): parameter
            for path, module in (self.modules.items() if has_ddp else ())
            for name, parameter in parameters_under_ddp(module).items()
        }
        self.parameters |= self._taken_by_ddp
        # FSDP2's own record of each parameter, under every name, and the dtype that it gathers in.
        self._managed: dict[str, tuple[Any, torch.dtype | None]] = {}
        paths = {module: path for path, module in self.modules.items()}
        for group in fsdp_groups(self.model):
            for managed in group.fsdp_params:
                info = managed._module_info
                # torch 2.5 has it on the group only, and 2.16 on the parameter only.
                policy = getattr(managed, "mp_policy", None) or group.mp_policy
                shared = zip(info.shared_modules, info.shared_param_names, strict=True)
                for module, attribute in ((info.module, info.param_name), *shared):
                    name = f"{paths[module]}.{attribute}".lstrip(".")
                    self._managed[name] = managed, policy.param_dtype
        for path, module in self.model.named_modules(remove_duplicate=False):  # T5's embedding
            for attribute, _ in module.named_parameters(recurse=False):
                if record := self._managed.get(f"{paths[module]}.{attribute}"):
                    self._managed[f"{path}.{attribute}"] = record
        # The modules may hold gathered parameters just now.
        for name in self.parameters.keys() & self._managed.keys():
            self.parameters[name] = self._managed[name][0].sharded_param
        self._regions = {name: self._region(name, p) for name, p in self.parameters.items()}

    def _region(self, name: str, parameter: Any) -> Region:
        spec = spec_of(parameter)
        if spec is None:
            return Region.whole(parameter.shape)
        if any(placement.is_partial() for placement in spec.placements):
            raise Unreadable(f"each rank holds a term of the weights of {name}, and not a slice")
        managed, _ = self._managed.get(name, (None, None))
        is_fsdps_shard = managed is not None and parameter is managed.sharded_param
        region = region_of(parameter, _fsdp_axes(managed) if is_fsdps_shard else ())
        if region.size != local(parameter).numel():
            raise Unreadable(
                f"a rank holds {local(parameter).numel()} elements of {name}, and by its shape "
                f"and placements it would hold {region.size}: give `DTensor.from_local` the shape"
            )
        return region

    def every_name(self) -> Iterable[tuple[str, Any]]:
        return [*super().every_name(), *self._taken_by_ddp.items()]

    def spans(self) -> Iterator[Span]:
        return (Span(name, self._regions[name], p) for name, p in self.parameters.items())

    def shard_ends(self) -> ShardEnds:
        ends = {}
        for name in self.parameters.keys() & self._managed.keys():
            managed, _ = self._managed[name]
            size = managed._orig_size
            dim = managed.fsdp_placement.dim if hasattr(managed, "fsdp_placement") else 0
            before = managed.mesh_info.shard_mesh_rank * managed.padded_sharded_param_size[dim]
            after = size[dim] - before - managed.sharded_size[dim]
            if managed.sharded_size.numel():
                stride = size[dim + 1 :].numel()
                ends[name] = (before * stride, size.numel() - 1 - after * stride)
        return ends

    def stored(self, name: str, parameter: Any) -> Tensor | Slice:
        """The unsharded parameter if one was left in place.

        Otherwise it is the padded buffer that FSDP2 gathers from, which ought to share its memory
        with the optimizer's shard.
        """
        managed, dtype = self._managed.get(name, (None, None))
        if managed and managed.sharded_state.name == "SHARDED_POST_FORWARD":
            # After an evaluation pass: even parts of the padded flat tensor, on fewer ranks.
            values = managed._sharded_post_forward_param_data
            start = managed.post_forward_mesh_info.shard_mesh_rank * len(values)
            spec = spec_before_fsdp(managed)
            gathered = region_in(spec) if spec else Region.whole(managed._orig_size)
            return Slice.within(gathered.part(start, len(values)), values)
        if spec_of(parameter) is None:
            return parameter
        values = local(parameter)
        if managed and parameter is managed.sharded_param:
            padded = managed._sharded_param_data.view(managed.padded_sharded_param_size)
            values = padded[tuple(map(slice, managed.sharded_size))].to(dtype or padded.dtype)
        return Slice.within(self._region(name, parameter), values)
