"""Stage 3 steps a layer that was left out with the gradient of the step before."""

from verdict import conclude

from deepspeed_on_cpu import differs, engine_for, run, whole
from torch_ranks import TwoLayers


def bug_shows(rank: int) -> bool:
    model = TwoLayers()
    engine = engine_for(model, zero_optimization={"stage": 3})
    for route in ([0], [1]):
        engine.backward(engine(1.0, route))
        engine.step()
    return differs("the weight that one step of two used", 0.0, whole(model.layers[0].weight))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
