"""With accumulation and an offloaded optimizer, Gemini saves the weights of the step before."""

from verdict import conclude

from colossalai_on_cpu import run
from gemini_on_cpu import backward, boost, ones


def bug_shows(rank: int, world_size: int) -> bool:
    model, optimizer = boost(ones(), enable_gradient_accumulation=True, offload_optim_frac=1.0)
    backward(model, optimizer)
    optimizer.step()
    saved = model.state_dict()["weight"][0, 0].item()
    print(f"saved weight after a step of 0.1 from 1: expected 0.9, got {saved:.3g}")
    return abs(saved - 0.9) > 0.01


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
