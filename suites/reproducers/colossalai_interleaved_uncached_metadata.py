"""The interleaved pipeline hangs with enable_metadata_cache=False."""

from verdict import conclude

from colossalai_hybrid_training import boost, tiny_model, train_step
from colossalai_on_cpu import run
from launching import hangs


def bug_shows(rank: int, world_size: int) -> bool:
    boosted = boost(
        tiny_model("llama"),
        pp_size=2,
        pp_style="interleaved",
        num_model_chunks=2,
        num_microbatches=4,
        enable_metadata_cache=False,
        overlap_p2p=False,  # gloo abandons the transfers whose handles the overlap drops
    )
    return hangs(lambda: train_step(boosted, micro_batches=4), inside="send_forward_recv_forward")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
