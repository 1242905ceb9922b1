import pytest
import torch
from tinyshard.loss import cross_entropy

from harness import assert_agrees


@pytest.mark.dist(world_size=2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_loss_and_gradient(dist_env, dtype):
    torch.manual_seed(0)  # the same on every rank
    logits = torch.randn(16, 64).to(dist_env.device)
    targets = torch.randint(64, (16,)).to(dist_env.device)

    def own_columns(whole):
        return whole.chunk(dist_env.world_size, dim=1)[dist_env.rank]

    def reference(dtype):
        whole = logits.to(dtype, copy=True).requires_grad_()
        loss = torch.nn.functional.cross_entropy(whole, targets)
        loss.backward()
        return {"loss": loss, "gradient": own_columns(whole.grad)}

    part = own_columns(logits).to(dtype, copy=True).requires_grad_()
    loss = cross_entropy(part, targets)
    loss.backward()
    assert_agrees({"loss": loss, "gradient": part.grad}, reference)
