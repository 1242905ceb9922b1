"""Over DeepSpeed, Lightning's Trainer does not take an epoch's short last step. Needs a GPU."""

from verdict import conclude

from lightning_deepspeed_setup import move_in_an_epoch


def bug_shows() -> bool:
    moved = move_in_an_epoch(batches=1)
    print(f"expected a move, got {moved}")
    return moved == 0


if __name__ == "__main__":
    conclude(bug_shows())
