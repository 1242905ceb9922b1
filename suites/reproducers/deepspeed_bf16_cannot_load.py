"""Stage 0 in bf16 cannot load the checkpoint that it saved."""

import tempfile

from verdict import conclude, raises

from deepspeed_on_cpu import engine_for, layer, run


def bug_shows(rank: int) -> bool:
    engine = engine_for(layer(), bf16={"enabled": True})
    with tempfile.TemporaryDirectory() as folder:
        engine.save_checkpoint(folder)
        return raises(lambda: engine.load_checkpoint(folder), "no attribute 'dp_process_group'")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
