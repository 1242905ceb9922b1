"""A checkpoint leaves out the GradScaler that DeepSpeed makes for fp16 autocast."""

import tempfile

from verdict import conclude

import torch

from deepspeed_on_cpu import FP16_AUTOCAST, differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    saving, loading = (engine_for(layer(), torch_autocast=FP16_AUTOCAST) for _ in range(2))
    saving.backward(saving(torch.full([4], 100.0)).float().sum())  # overflows
    saving.step()
    with tempfile.TemporaryDirectory() as folder:
        saving.save_checkpoint(folder)
        loading.load_checkpoint(folder)
    saved, loaded = (e.torch_autocast_z0_gradscaler.get_scale() for e in (saving, loading))
    return differs("loss scale after loading", saved, loaded)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
