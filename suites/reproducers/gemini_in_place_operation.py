"""Under Gemini, a model cannot call tanh_ on the output of a layer."""

from colossalai_on_cpu import run
from gemini_on_cpu import backward, boost, ones


def bug_shows(rank: int, world_size: int) -> bool:
    layer = ones()
    layer.register_forward_hook(lambda module, inputs, output: output.tanh_())
    model, optimizer = boost(layer)
    try:
        backward(model, optimizer)
    except RuntimeError as error:
        print(f"expected a forward and backward pass, got {error!r}")
        return True
    print("expected a forward and backward pass, and got one")
    return False


if __name__ == "__main__":
    run(bug_shows, world_size=1)
