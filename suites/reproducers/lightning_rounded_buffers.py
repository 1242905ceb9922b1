"""Under Fabric's FSDPStrategy, mixed precision rounds rotary frequencies. Needs a GPU."""

from pathlib import Path

from verdict import conclude

from lightning.fabric import Fabric

from launching import join_group, on_ranks
from rotary_buffer import Rotary, angle_is_wrong


def bug_shows(rank: int, world_size: int, folder: Path) -> bool:
    join_group("nccl", rank, world_size, folder)
    fabric = Fabric(accelerator="cuda", devices=1, strategy="fsdp", precision="bf16-mixed")
    fabric.launch()
    return angle_is_wrong(fabric.setup_module(Rotary()))


if __name__ == "__main__":
    conclude(on_ranks(bug_shows, world_size=1))
