"""Legacy ZeRO's checkpoint forgets how near the loss scale was to growing."""

from verdict import conclude

from colossalai_legacy_setup import build, one_weight
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    (_, trained), (_, resumed) = (build(one_weight, growth_interval=2) for _ in range(2))
    trained.step()
    resumed.load_state_dict(trained.state_dict())
    trained.step()
    resumed.step()
    print(f"scale a step after loading: expected {trained.loss_scale}, got {resumed.loss_scale}")
    return resumed.loss_scale != trained.loss_scale


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
