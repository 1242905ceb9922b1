"""In fp32, Megatron-FSDP cannot prepare the checkpoint of a model with gated activations."""

from pathlib import Path

from verdict import conclude, raises

from megatron.core.transformer.fsdp_dtensor_checkpoint import handle_swiglu_in_state_dict
from megatron.core.utils import unwrap_model

from megatron_training import Training, fsdp, run


def bug_shows(folder: Path) -> bool:
    model = unwrap_model(Training(fsdp(), gated_linear_unit=True).model)
    state = model.state_dict_for_save_checkpoint()
    return raises(
        lambda: handle_swiglu_in_state_dict(model, state, None),
        "GPTModel has no attribute `module`",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
