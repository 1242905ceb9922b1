"""The recipe that DeepSpeed promises under its options."""

import torch

from harness.case import Case, Options
from harness.engines.deepspeed.declarations.options import (
    casts_weights,
    is_unwrapped,
    skips_nonfinite,
)
from harness.engines.recipe import Recipe
from harness.workload.objective import DTYPES


def recipe_of(case: Case, options: Options) -> Recipe:
    compute = DTYPES[case.precision]
    weights = compute if casts_weights(case, options) else torch.float32
    # Under autocast, ZeRO sends the gradients of linear and convolution layers in 16 bits.
    sent = compute if options["stage"] else weights
    masters = torch.bfloat16 if options["bf16_optimizer_states"] else torch.float32
    return Recipe(
        compute=compute,
        autocast=bool(options["torch_autocast"]),
        reduction=DTYPES.get(str(options["communication_data_type"]), sent),
        accumulation=DTYPES.get(str(options["grad_accum_dtype"]), weights),
        buffers=weights if options["buffer_dtype"] == "weights" else torch.float32,
        masters=masters,
        optimizer_state=masters,
        unused="stepped",
        skips_nonfinite=skips_nonfinite(case, options),
        schedules_skipped_steps=is_unwrapped(case, options),
    )
