"""ColossalAI's CUDA kernels and its asynchronous writer, as its own classes reach them."""

import importlib.util
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from harness.emulated import races, stand_ins

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("colossalai"), reason="needs colossalai"),
    pytest.mark.dist(world_size=1, pool="colossalai", preload="colossalai.nn.optimizer"),
]


def trained(make_optimizer, device="cuda", dtype=torch.float32):
    """The change in two weights over three steps."""
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(7,), (3, 5)]]
    weights = [tensor.to(device, dtype, copy=True).requires_grad_() for tensor in start]
    optimizer = make_optimizer(weights)
    for _ in range(3):
        for weight in weights:
            weight.grad = torch.randn(weight.shape).to(weight)
        optimizer.step()
    return [
        after.detach().cpu().float() - before for after, before in zip(weights, start, strict=True)
    ]


def test_the_fused_optimizers_step_as_plain_ones_do_in_float64():
    from colossalai.nn.optimizer import FusedAdam, FusedLAMB, FusedSGD, HybridAdam

    adam = {"lr": 0.1, "weight_decay": 0.5}
    sgd = adam | {"momentum": 0.9, "nesterov": True}
    # Without decay and clipping, LAMB does not adapt its rate, and is Adam.
    lamb = {"lr": 0.1, "weight_decay": 0.0, "eps": 1e-6}
    pairs = [
        (partial(HybridAdam, **adam), partial(torch.optim.AdamW, **adam)),
        (partial(FusedAdam, adamw_mode=False, **adam), partial(torch.optim.Adam, **adam)),
        (partial(FusedSGD, **sgd), partial(torch.optim.SGD, **sgd)),
        (partial(FusedLAMB, max_grad_norm=1e9, **lamb), partial(torch.optim.Adam, **lamb)),
    ]
    for fused, plain in pairs:
        assert_close(trained(fused), trained(plain, "cpu", torch.float64), msg=str(fused))
    assert "ColossalAI's fused optimizer kernels, by torch's ops" in stand_ins.in_use()


def test_only_adams_kernel_takes_bf16():
    from colossalai.kernel.kernel_loader import FusedOptimizerLoader
    from colossalai.nn.optimizer import FusedAdam, FusedSGD

    assert trained(partial(FusedAdam, lr=0.1), dtype=torch.bfloat16)[0].abs().max() > 0.1
    with pytest.raises(RuntimeError, match="not implemented for"):
        trained(partial(FusedSGD, lr=0.1), dtype=torch.bfloat16)

    kernels = FusedOptimizerLoader().load()
    flag = torch.zeros(1, dtype=torch.int32, device="cuda")
    values = torch.tensor([3.0, 4.0], device="cuda", dtype=torch.float16)
    kernels.multi_tensor_scale(2048, flag, [[values], [values]], 2.0)
    assert kernels.multi_tensor_l2norm(2048, flag, [[values]], False)[0].item() == 10
    with pytest.raises(RuntimeError, match="not implemented for"):
        kernels.multi_tensor_l2norm(2048, flag, [[values.bfloat16()]], False)


def test_the_layer_norm_and_its_gradients_are_torchs():
    from colossalai.nn.layer.layernorm import MixedFusedLayerNorm

    features, weight, incoming = torch.randn(4, 6), torch.randn(6), torch.randn(4, 6)
    results = []
    for norm in (MixedFusedLayerNorm(6).cuda(), torch.nn.LayerNorm(6).double()):
        norm.weight.data.copy_(weight)
        inputs = features.to(norm.weight).requires_grad_()
        output = norm(inputs)
        output.backward(incoming.to(output))
        results.append([output, inputs.grad, norm.weight.grad, norm.bias.grad])
    assert_close(*results, check_device=False, check_dtype=False, rtol=1e-5, atol=1e-5)
    assert "ColossalAI's fused layer norm, by torch's ops" in stand_ins.in_use()


def test_an_asynchronous_save_writes_a_file_that_loads(tmp_path):
    from colossalai.utils.safetensors import move_and_save, save
    from safetensors.torch import load_file

    state = {"weight": torch.randn(3, 5), "empty": torch.ones(0), "count": torch.tensor(7)}
    on_gpu = {name: tensor.cuda() for name, tensor in state.items()}
    pinned = {name: torch.empty_like(tensor, pin_memory=True) for name, tensor in state.items()}
    save(tmp_path / "from_cpu", state).synchronize()
    move_and_save(tmp_path / "from_gpu", on_gpu).synchronize()
    move_and_save(tmp_path / "by_pinned", on_gpu, pinned).synchronize()
    for name in ("from_cpu", "from_gpu", "by_pinned"):
        assert_close(load_file(tmp_path / name), state, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="a GPU's memory"):
        save(tmp_path / "by_address", on_gpu)


@pytest.mark.parametrize("waits", [True, False])
def test_a_step_races_with_an_asynchronous_save_unless_it_waits(tmp_path, waits):
    from colossalai.utils.safetensors import move_and_save

    weight = torch.ones(4, device="cuda")
    torch.cuda.synchronize()
    with races.collected() as found:
        writer = move_and_save(tmp_path / "weights", {"weight": weight})
        if waits:
            writer.sync_before_step()
        weight.add_(1)
        writer.synchronize()
    assert [race.first.function for race in found] == ([] if waits else ["move_and_save"])
