"""Stage 3 does not load the weights when it is asked for them alone."""

import tempfile

from verdict import conclude

from deepspeed_on_cpu import differs, engine_for, layer, run, train_step, whole


def bug_shows(rank: int) -> bool:
    saving, loading = (engine_for(layer(), zero_optimization={"stage": 3}) for _ in range(2))
    train_step(saving)
    with tempfile.TemporaryDirectory() as folder:
        saving.save_checkpoint(folder)
        loading.load_checkpoint(folder, load_module_only=True)
    return differs("loaded weight", 0.0, whole(loading.module.weight))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
