"""With torch's Adam, Megatron-FSDP's ranks do not match their collectives as they save."""

from pathlib import Path

from verdict import conclude

from megatron.core.distributed.fsdp.src.megatron_fsdp import uneven_dtensor

from launching import hangs
from megatron_training import Training, fsdp, run


def bug_shows(folder: Path) -> bool:
    trained = Training(fsdp())
    trained.step()
    prepare = uneven_dtensor.preprocess_state_dict_for_uneven_dtensor
    return hangs(lambda: prepare(trained.state("fsdp_dtensor")), inside=prepare.__name__)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
