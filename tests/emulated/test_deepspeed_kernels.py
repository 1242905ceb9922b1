"""DeepSpeed's optimizers, as any script makes them, against references in float64."""

import importlib.util
import itertools
from functools import partial

import pytest
import torch

from harness import emulated
from harness.emulated import races, stand_ins

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed"),
    pytest.mark.dist(world_size=1),
]
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# All exact in fp32, in which the kernels take their settings.
LR, BETAS, EPS, DECAY = 2**-3, (0.75, 0.875), 2**-6, 0.25


def check_steps(make_optimizer, reference, dtype, device="cuda"):
    """`reference` gets a gradient, a weight, the state and the step, and returns the new ones.

    It starts each step from the optimizer's own values, so the results are one rounding apart.
    """
    weight = torch.nn.Parameter(torch.randn(7, 9).to(device, dtype))
    optimizer = make_optimizer([weight])
    for step in (1, 2, 3):
        weight.grad = torch.randn(7, 9).to(device, dtype)
        state = {
            name: optimizer.state[weight].get(name, torch.zeros_like(weight)).double()
            for name in ("exp_avg", "exp_avg_sq")
        }
        expected = reference(weight.grad.double(), weight.detach().double(), step, **state)
        optimizer.step()
        actual = optimizer.state[weight] | {"weight": weight.detach()}
        for name, values in expected.items():
            error = 4 * torch.finfo(torch.float32).eps
            rounding = torch.finfo(dtype).eps / 2 + error
            torch.testing.assert_close(actual[name].double(), values, rtol=rounding, atol=error)


def moments(gradient, exp_avg, exp_avg_sq):
    return exp_avg.lerp(gradient, 1 - BETAS[0]), exp_avg_sq.lerp(gradient**2, 1 - BETAS[1])


def lion(gradient, weight, step, exp_avg, exp_avg_sq):
    sign = torch.where(exp_avg.lerp(gradient, 1 - BETAS[0]) > 0, 1, -1)
    weight = weight - LR * (sign + DECAY * weight)
    return {"weight": weight, "exp_avg": exp_avg.lerp(gradient, 1 - BETAS[1])}


@pytest.mark.parametrize("dtype", DTYPES)
def test_fused_adam(dtype):
    from deepspeed.ops.adam import FusedAdam

    for decouples, corrects in itertools.product([False, True], repeat=2):

        def adam(gradient, weight, step, decouples=decouples, corrects=corrects, **state):
            mean, square = moments(gradient if decouples else gradient + DECAY * weight, **state)
            biases = [1 - beta**step if corrects else 1 for beta in BETAS]
            direction = mean / biases[0] / ((square / biases[1]).sqrt() + EPS)
            if decouples:
                direction += DECAY * weight
            return {"weight": weight - LR * direction, "exp_avg": mean, "exp_avg_sq": square}

        settings = {"adam_w_mode": decouples, "bias_correction": corrects, "weight_decay": DECAY}
        check_steps(partial(FusedAdam, lr=LR, betas=BETAS, eps=EPS, **settings), adam, dtype)
    assert "DeepSpeed's fused CUDA Adam kernel, by torch's ops" in stand_ins.in_use()


@pytest.mark.parametrize("dtype", DTYPES)
def test_fused_lion(dtype):
    from deepspeed.ops.lion import FusedLion

    check_steps(partial(FusedLion, lr=LR, betas=BETAS, weight_decay=DECAY), lion, dtype)
    unused = torch.nn.Parameter(torch.zeros(2, dtype=dtype, device="cuda"))
    unused.grad = torch.zeros_like(unused)
    FusedLion([unused], lr=LR).step()
    assert unused.tolist() == [LR, LR]  # as the CUDA kernel has it


@pytest.mark.parametrize(
    ("eps_inside", "corrects", "bounds"),
    [(False, True, (0.01, 10)), (True, False, (0.01, 0.25)), (False, False, (4, 10))],
)
def test_fused_lamb(eps_inside, corrects, bounds):
    from deepspeed.ops.lamb import FusedLamb

    def lamb(gradient, weight, step, **state):
        mean, square = moments(gradient, **state)
        root = (square + EPS).sqrt() if eps_inside else square.sqrt() + EPS
        direction = mean / root + DECAY * weight
        size = LR * (weight.norm() / direction.norm()).clamp(*bounds)
        if corrects:
            size *= (1 - BETAS[1] ** step) ** 0.5 / (1 - BETAS[0] ** step)
        return {"weight": weight - size * direction, "exp_avg": mean, "exp_avg_sq": square}

    settings = {"eps_inside_sqrt": eps_inside, "min_coeff": bounds[0], "max_coeff": bounds[1]}
    settings |= {"bias_correction": corrects, "weight_decay": DECAY}
    check_steps(partial(FusedLamb, lr=LR, betas=BETAS, eps=EPS, **settings), lamb, torch.float32)


def test_fused_lamb_takes_scaled_fp16_gradients_and_no_bf16():
    from deepspeed.ops.lamb import FusedLamb

    plain, master = (torch.nn.Parameter(torch.linspace(1, 2, 8, device="cuda")) for _ in range(2))
    gradient, copy = torch.randn(8, device="cuda").half(), torch.empty(8, device="cuda").half()
    plain.grad = gradient.float()
    FusedLamb([plain], lr=LR).step()
    FusedLamb([master], lr=LR).step(grads=[8 * gradient], output_params=[copy], scale=8.0)
    assert torch.equal(master, plain)
    assert torch.equal(copy, plain.half())
    with pytest.raises(NotImplementedError, match="bfloat16"):
        FusedLamb([master]).step(grads=[gradient.bfloat16()])


def test_a_fused_step_on_another_stream_races_with_the_gradient():
    from deepspeed.ops.adam import FusedAdam
    from deepspeed.ops.lamb import FusedLamb
    from deepspeed.ops.lion import FusedLion

    for kind in (FusedAdam, FusedLion, FusedLamb):
        weight = torch.nn.Parameter(torch.ones(8, device="cuda"))
        optimizer = kind([weight])
        torch.cuda.synchronize()
        with races.collected() as found:
            weight.grad = torch.ones_like(weight)
            with torch.cuda.stream(torch.cuda.Stream()):
                optimizer.step()
            torch.cuda.synchronize()
        assert len(found) == 1, kind


def test_cpu_adam_comes_from_our_cache():
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    def adamw(gradient, weight, step, **state):
        mean, square = moments(gradient, **state)
        root = (square / (1 - BETAS[1] ** step)).sqrt() + EPS
        direction = mean / (1 - BETAS[0] ** step) / root + DECAY * weight
        return {"weight": weight - LR * direction, "exp_avg": mean, "exp_avg_sq": square}

    make = partial(DeepSpeedCPUAdam, lr=LR, betas=BETAS, eps=EPS, weight_decay=DECAY)
    check_steps(make, adamw, torch.float32, device="cpu")
    assert "the loader of DeepSpeed's CPU optimizer kernels" in stand_ins.in_use()


def test_cpu_lion_and_adagrad():
    from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
    from deepspeed.ops.lion import DeepSpeedCPULion

    def adagrad(gradient, weight, step, exp_avg, exp_avg_sq):
        square = exp_avg_sq + gradient**2
        return {"weight": weight - LR * gradient / (square.sqrt() + EPS), "exp_avg_sq": square}

    make_lion = partial(DeepSpeedCPULion, lr=LR, betas=BETAS, weight_decay=DECAY)
    check_steps(make_lion, lion, torch.float32, device="cpu")
    check_steps(partial(DeepSpeedCPUAdagrad, lr=LR, eps=EPS), adagrad, torch.float32, device="cpu")


def test_builders_say_yes_to_what_runs_and_no_to_the_rest():
    import deepspeed
    from deepspeed.ops import op_builder

    compatible = deepspeed.ops.__compatible_ops__
    for name in ("fused_adam", "fused_lion", "fused_lamb", "cpu_adam", "cpu_adagrad", "cpu_lion"):
        assert compatible[name], name
    for name in ("quantizer", "transformer", "transformer_inference", "random_ltd", "gds", "dc"):
        assert not compatible[name], name
    with pytest.raises(NotImplementedError, match=f"quantizer {emulated.NO_KERNEL}. It was called"):
        op_builder.QuantizerBuilder().load()
    # Older releases ask this as they are imported.
    assert op_builder.builder.assert_no_cuda_mismatch()
