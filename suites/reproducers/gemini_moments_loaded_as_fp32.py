"""Without master weights, Gemini keeps half-precision moments, but loads them as fp32."""

from verdict import conclude

from colossalai_on_cpu import run
from gemini_on_cpu import backward, boost, ones


def bug_shows(rank: int, world_size: int) -> bool:
    model, optimizer = boost(ones(), master_weights=False)
    backward(model, optimizer)
    optimizer.step()
    _, resumed = boost(ones(), master_weights=False)
    resumed.load_state_dict(optimizer.state_dict())
    expected, actual = (
        next(iter(each.optim.state.values()))["exp_avg"].dtype for each in (optimizer, resumed)
    )
    print(f"the moments' dtype after loading: expected {expected}, got {actual}")
    return actual != expected


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
