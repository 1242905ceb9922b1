"""With average_in_collective, Megatron-FSDP's expert gradients are too large."""

from pathlib import Path

from verdict import conclude

from megatron_training import EXPERTS, Training, differs, fsdp, run


def bug_shows(folder: Path) -> bool:
    def experts_norm(averages: bool) -> float:
        ddp = fsdp(average_in_collective=averages)
        training = Training(ddp, expert_model_parallel_size=2, **EXPERTS)
        training.backward()
        own = [p.grad for name, p in training.model.named_parameters() if ".experts." in name]
        return sum(each.to_local().square().sum().item() for each in own if each is not None) ** 0.5

    return differs("the experts' gradient norm", experts_norm(True), experts_norm(False))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=4))
