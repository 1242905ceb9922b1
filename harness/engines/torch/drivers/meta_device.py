"""Initialisation on the meta device, in the ways that the two FSDPs document."""

from typing import Any

import torch
from torch import nn

from harness.engines.protocol import Job


def to_meta(model: nn.Module) -> None:
    """Its parameters alone, as accelerate's `init_empty_weights` does, with their ties."""
    made = {p: nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module._parameters[name] = made[parameter]


def fsdp_arguments(job: Job) -> dict[str, Any]:
    """Loaded weights lie on rank 0 alone, and FSDP sends them to the others."""
    loads, device = job.case.init == "lazy_loaded", job.env.device
    if loads and job.env.rank == 0:
        job.model.load_state_dict(job.pretrained)
    else:
        to_meta(job.model)
    names = {parameter: name for name, parameter in job.model.named_parameters()}
    made: dict[nn.Parameter, nn.Parameter] = {}

    def materialize(module: nn.Module) -> None:
        """`to_empty` would part tied weights, and wipe the buffers."""
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old.is_meta and old not in made:
                made[old] = nn.Parameter(torch.empty_like(old, device=device), old.requires_grad)
                if not loads:
                    job.draw(names[old], made[old])
            module._parameters[name] = made.get(old, old)

    return {"param_init_fn": materialize, "sync_module_states": loads}


def materialize_shards(job: Job, model: nn.Module, device: torch.device) -> None:
    """After `fully_shard`. `model` is this rank's, which under a pipeline is one stage."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    model.to_empty(device=device)
    for name, buffer in model.named_buffers():  # which `to_empty` wipes, and no file holds
        buffer.data = buffers[name].to(job.env.device)
    if job.case.init == "lazy":
        for name, parameter in model.named_parameters():
            job.draw(name, parameter)
        return
    own: dict[str, Any] = {name: job.pretrained[name] for name in model.state_dict()}
    set_model_state_dict(model, own, options=StateDictOptions(full_state_dict=True))
