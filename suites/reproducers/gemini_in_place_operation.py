"""Under Gemini, a model cannot call tanh_ on the output of a layer."""

from verdict import conclude, raises

from colossalai_on_cpu import run
from gemini_on_cpu import backward, boost, ones


def bug_shows(rank: int, world_size: int) -> bool:
    layer = ones()
    layer.register_forward_hook(lambda module, inputs, output: output.tanh_())
    model, optimizer = boost(layer)
    return raises(lambda: backward(model, optimizer), "PostFwdPreBwd.* modified inplace")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
