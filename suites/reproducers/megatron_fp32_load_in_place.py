"""In fp32, the distributed optimizer loads by writing into weights that need gradients."""

from pathlib import Path

from verdict import conclude, raises

from megatron_training import SHARDED, Training, run


def bug_shows(folder: Path) -> bool:
    trained = Training(SHARDED)
    trained.step()
    trained.save(folder)
    return raises(lambda: trained.load(folder), "a view of a leaf Variable that requires grad")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
