"""Gemini resumes from master weights that were rounded to half precision."""

from verdict import conclude

from colossalai_on_cpu import run
from gemini_on_cpu import backward, boost, ones


def bug_shows(rank: int, world_size: int) -> bool:
    model, optimizer = boost(ones())
    backward(model, optimizer)
    optimizer.step()
    resumed, resumed_optimizer = boost(ones())
    resumed.load_state_dict(model.state_dict())
    resumed_optimizer.load_state_dict(optimizer.state_dict())
    expected, actual = (
        gemini.chunk_manager.get_chunk(gemini.fp32_params[0]).payload[0].item()
        for gemini in (model, resumed)
    )
    print(f"master weight after loading: expected {expected:.7f}, got {actual:.7f}")
    return actual != expected


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
