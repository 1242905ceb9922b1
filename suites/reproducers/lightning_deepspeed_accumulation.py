"""Lightning's Trainer and DeepSpeed both divide by accumulate_grad_batches. Needs a GPU."""

from verdict import conclude

from lightning_deepspeed_setup import move_in_an_epoch


def bug_shows() -> bool:
    moved = move_in_an_epoch(batches=2)
    print(f"expected a move of 1.0, got {moved}")
    return moved != 1


if __name__ == "__main__":
    conclude(bug_shows())
