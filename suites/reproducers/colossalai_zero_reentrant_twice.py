"""ZeRO cannot reduce a weight whose two reentrant checkpoint segments share a bucket."""

from verdict import conclude, raises

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from colossalai_on_cpu import run
from colossalai_zero_setup import boost, input_of


class Twice(nn.Linear):
    def forward(self, features: Tensor) -> Tensor:
        for _ in range(2):
            features = checkpoint(super().forward, features, use_reentrant=True)
        return features


def bug_shows(rank: int, world_size: int) -> bool:
    _, model, optimizer = boost(Twice(1, 1, bias=False))
    loss = model(input_of(model).requires_grad_()).sum()
    return raises(lambda: optimizer.backward(loss), "'NoneType' object has no attribute 'detach'")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
