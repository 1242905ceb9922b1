"""Megatron cannot load a distributed checkpoint of SGD."""

from pathlib import Path

from verdict import conclude, raises

from megatron_training import Training, run


def bug_shows(folder: Path) -> bool:
    trained = Training(optimizer={"optimizer": "sgd"})
    trained.step()
    trained.save(folder)
    return raises(
        lambda: trained.load(folder),
        "'NoneType' object is not callable",
        inside="sharded_state_dict",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
