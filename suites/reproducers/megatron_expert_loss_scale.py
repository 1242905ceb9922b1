"""After an overflow outside the experts, their gradients are unscaled by the old loss scale."""

from pathlib import Path

from verdict import conclude

import torch

from megatron_training import EXPERTS, Training, differs, run


def bug_shows(folder: Path) -> bool:
    def experts_norm(overflows: bool) -> float:
        training = Training(dtype=torch.float16, expert_model_parallel_size=2, **EXPERTS)
        if overflows:
            training.backward()
            training.network.output_layer.weight.main_grad[0, 0] = float("inf")
            training.optimizer.step()  # which is skipped
        training.backward()
        training.optimizer.prepare_grads()
        return training.optimizer.chained_optimizers[1].get_grad_norm()

    return differs("the experts' gradient norm", experts_norm(True), experts_norm(False))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
