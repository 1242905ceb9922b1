"""Megatron-FSDP's checkpoints, saved and loaded as Megatron's training script does."""

from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from harness.engines.megatron.drivers.checkpoints import Checkpoints


class FsdpCheckpoints(Checkpoints):
    """The format `fsdp_dtensor`, which torch writes."""

    def save(self, directory: Path, extra: dict[str, Any]) -> None:
        dcp.save(self._for_torch(self._state() | extra), checkpoint_id=directory)

    def _metadata(self) -> dict[str, Any]:
        return super()._metadata() | {"distrib_optim_sharding_type": "fsdp_dtensor"}

    def _model_state(self) -> dict[str, Any]:
        return {"model0": self.models[0].state_dict_for_save_checkpoint()}

    def _load_into_model(self, wanted: dict[str, Any], directory: Path) -> dict[str, Any]:
        loaded = self._for_torch(wanted)
        dcp.load(loaded, checkpoint_id=directory)  # in place, but for what is no tensor
        # It prefixes the names once too often, but copies the masters to the working weights.
        self.chunks[0].load_state_dict(wanted["model0"], strict=False)
        return loaded | {key: wanted[key] for key in wanted.keys() & {"model0", "optimizer"}}

    def _for_torch(self, state: dict[str, Any]) -> dict[str, Any]:
        from megatron.core.distributed.fsdp.src.megatron_fsdp import uneven_dtensor
        from megatron.core.transformer import fsdp_dtensor_checkpoint as forms

        (model,), state = self.models, dict(state)
        forms.handle_fp8_extra_state_case(state["model0"])
        if model.config.gated_linear_unit:
            parts = state["model0"], state.get("optimizer")
            state["model0"], optimizer = forms.handle_swiglu_in_state_dict(model, *parts)
            state |= {"optimizer": optimizer} if optimizer else {}
        if experts := model.config.num_moe_experts:
            state["model0"] = forms.handle_experts_in_state_dict(state["model0"], experts)
        uneven_dtensor.preprocess_state_dict_for_uneven_dtensor(state)
        return state
