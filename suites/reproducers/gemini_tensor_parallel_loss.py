"""With tp_size, Gemini takes the gradient of the sum over the tokens, and reports their mean."""

from verdict import conclude

from colossalai_hybrid_training import tiny_model
from colossalai_on_cpu import run
from gemini_tensor_parallel import trained


def bug_shows(rank: int, world_size: int) -> bool:
    norms = []
    for tp_size in (1, 2):
        optimizer = trained(tiny_model("llama"), tp_size=tp_size, min_chunk_size_m=1)
        # Of the final norm's weight, which no rank splits.
        *_, moment, _ = (state["exp_avg"] for state in optimizer.optim.state.values())
        norms.append(moment.norm().item())
    print(f"rank {rank}: expected a first moment of {norms[0]:.3g}, actual {norms[1]:.3g}")
    return norms[1] > 2 * norms[0]


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
