"""With overlap_allgather, a model cannot call tanh_ on the output of a layer."""

from verdict import conclude, raises

from colossalai_on_cpu import run
from colossalai_zero_setup import boost, ones, train_step


def bug_shows(rank: int, world_size: int) -> bool:
    layer = ones()
    layer.register_forward_hook(lambda module, inputs, output: output.tanh_())
    _, model, optimizer = boost(layer, precision="fp32", overlap_allgather=True)
    return raises(lambda: train_step(model, optimizer), "PostFwdPreBwd.* modified inplace")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
