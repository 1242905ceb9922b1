"""Stage 3 loses a gradient of a layer that runs in two reentrant checkpoint segments."""

from verdict import conclude

from deepspeed_on_cpu import differs, engine_for, run, whole
from torch_ranks import TwoLayers


def bug_shows(rank: int) -> bool:
    model = TwoLayers(reentrant=True)
    engine = engine_for(model, zero_optimization={"stage": 3, "reduce_bucket_size": 1})
    engine.backward(engine(1.0, [0, 1, 0]))
    engine.step()
    return differs("the gradient of w*w", 2.0, 1 - whole(model.layers[0].weight))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
