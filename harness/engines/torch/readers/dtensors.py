"""DTensor shards, as FSDP2 and torch's tensor parallelism lay them out."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from harness.engines.reader import ModelReader, ShardEnds, Span
from harness.judge.slices import Region, Slice, local


def region_of(tensor: Any) -> Region:
    """Of a DTensor's local part, or of a whole tensor."""
    kept: dict[int, range] = {}
    # A strided shard cuts what a later mesh dimension has cut already.
    placements = enumerate(getattr(tensor, "placements", ()))
    for axis, placement in sorted(placements, key=lambda p: hasattr(p[1], "split_factor")):
        if hasattr(placement, "dim"):
            mesh, indices = tensor.device_mesh, range(tensor.shape[placement.dim])
            indices = kept.get(placement.dim, indices)
            share, place = -(-len(indices) // mesh.size(axis)), mesh.get_local_rank(axis)
            kept[placement.dim] = indices[place * share : (place + 1) * share]
    return Region.box(tensor.shape, {dimension: [indices] for dimension, indices in kept.items()})


def fsdp_groups(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        if hasattr(module, "_get_fsdp_state"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            groups = getattr(state, "_fsdp_param_groups", None)
            yield from filter(None, [state._fsdp_param_group] if groups is None else groups)


class DTensorReader(ModelReader):
    def __init__(
        self, model: nn.Module, optimizer: Any, scaler: torch.amp.GradScaler | None = None
    ) -> None:
        super().__init__(model, optimizer, scaler)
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
        self._regions = {name: region_of(tensor) for name, tensor in self.parameters.items()}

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
            return Slice.within(Region.whole(managed._orig_size).part(start, len(values)), values)
        values = local(parameter)
        if managed and parameter is managed.sharded_param:
            padded = managed._sharded_param_data.view(managed.padded_sharded_param_size)
            values = padded[tuple(map(slice, managed.sharded_size))].to(dtype or padded.dtype)
        return Slice.within(region_of(parameter), values)
