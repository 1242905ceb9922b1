"""What can be wrong with saving a checkpoint, with its files, and with resuming from it."""

from harness.causes import cause


@cause
def disturbed_by_saving() -> str:
    return "saving changed the run that saved"


@cause
def file_not_the_live_state() -> str:
    return "the file does not hold the engine's live state"


@cause
def missing_from_checkpoint(name: str) -> str:
    return f"{name} is missing from the checkpoint"


@cause
def unknown_name_in_checkpoint(name: str) -> str:
    return f"the plain model has no {name}"


@cause
def lost_by_checkpoint(part: str) -> str:
    return f"the checkpoint lost the {part}"


@cause
def restored_in_another_dtype() -> str:
    return "another dtype"


@cause
def resumed_run_differs() -> str:
    return "the resumed run differs from the uninterrupted one, from the same visible state"


@cause
def weights_alone_load_otherwise() -> str:
    return "loading the weights alone gives other weights than resuming"


@cause
def torch_checkpoint_loads_otherwise() -> str:
    return "loading plain torch's checkpoint gives another state than loading its own"


@cause
def other_world_size_loads_otherwise(ranks: int) -> str:
    return f"loading on {ranks} ranks gives another state than on the same"
