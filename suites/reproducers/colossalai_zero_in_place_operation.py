"""With overlap_allgather, a model cannot call tanh_ on the output of a layer."""

from colossalai_on_cpu import run
from colossalai_zero_setup import boost, ones, train_step


def bug_shows(rank: int, world_size: int) -> bool:
    layer = ones()
    layer.register_forward_hook(lambda module, inputs, output: output.tanh_())
    _, model, optimizer = boost(layer, precision="fp32", overlap_allgather=True)
    try:
        train_step(model, optimizer)
    except RuntimeError as error:
        print(f"expected a step, got {error!r}")
        return True
    print("expected a step, and got one")
    return False


if __name__ == "__main__":
    run(bug_shows, world_size=1)
