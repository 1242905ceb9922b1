"""For `--layout`: by_hand.py with two layers and two experts, on two stages of two ranks."""


def experts_of_two_stages(name, rank, baseline):
    expert, stage = divmod(rank, 2)
    if not name.startswith("blocks.0."):
        return None
    name = name.replace("blocks.0.", f"blocks.{stage}.").replace("experts.0.", f"experts.{expert}.")
    return baseline[name]
