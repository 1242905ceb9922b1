"""An "agrees" is about the user's optimizer, buffers and engine, and says how much it shows."""

import importlib.util

import pytest
import torch
from torch import nn

from harness import Divergence, check
from harness.case import UsageError
from harness.engines.colossalai.drivers.fsdp import ColossalFSDP
from harness.engines.colossalai.drivers.zero import ColossalZero
from harness.engines.torch.drivers.ddp import DDP
from harness.judge.verdict import CannotJudge
from harness.ranks import settings
from harness.run.api import make_case, patience_for
from harness.run.runner import run_case

needs_colossalai = pytest.mark.skipif(
    not importlib.util.find_spec("colossalai"), reason="needs colossalai"
)


def named(function):
    return f"{__file__}:{function.__name__}"


def parts(builder, criterion=nn.functional.mse_loss, optimizer=torch.optim.AdamW):
    batches = [(torch.randn(4, 6), torch.randn(4, 6)) for _ in range(32)]
    return builder, batches, batches, optimizer, criterion


def mlp():
    return nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 6))


class Waves(nn.Linear):
    def __init__(self, position):
        super().__init__(6, 6)
        self.register_buffer("offset", torch.linspace(0.1, 0.7, 6))
        self.register_buffer("frequencies", torch.linspace(0.1, 0.7, 6), persistent=False)
        self.position = position

    def forward(self, x):
        wave = (self.position * self.frequencies.float()).cos() + self.offset
        return super().forward(x) * wave.to(x.dtype)


def late_position():
    return parts(lambda: Waves(5000))


def early_position():
    return parts(lambda: Waves(1))


class Mixing(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("mix", torch.eye(6))

    def forward(self, x):
        return super().forward(x) @ self.mix


def with_a_matrix_buffer():
    return parts(Mixing)


class TwoInputs(nn.Linear):
    def forward(self, x, y):
        return (super().forward(x) - super().forward(y)).float().square().mean()


def without_a_label():
    return parts(lambda: TwoInputs(6, 6), criterion=None)


class FastInEvaluation(nn.Sequential):
    """As nn.TransformerEncoder does, it reads its layer's weights without calling the layer."""

    def forward(self, x):
        return super().forward(x) if self.training else x @ self[1].weight


def evaluating_past_its_layer():
    return parts(lambda: FastInEvaluation(nn.Linear(6, 6), nn.Linear(6, 6)))


def with_batch_norm():
    return parts(lambda: nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6)))


def constant_loss():
    return parts(mlp, lambda output, label: torch.ones((), requires_grad=True))


def zero_gradient():
    return parts(mlp, lambda output, label: 0 * output.sum())


def nan_loss():
    return parts(mlp, lambda output, label: output.sum() + torch.nan)


def all_frozen():
    return parts(lambda: mlp().requires_grad_(False))


def one_input():
    _, batches, *_ = parts(mlp)
    batches = [(batches[0][0], label) for _, label in batches]
    return mlp, batches, batches, None, lambda output, label: output.square().mean()


def mostly_dead():
    def build():
        model = mlp()
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
        return model

    return parts(build)


@pytest.mark.parametrize("judge", ["calibrated", "loose"])
def test_a_cast_that_changes_the_result_names_its_buffer(judge):
    with pytest.raises(Divergence, match=r"tensors: frequencies\n(.*\n)*.*rounds frequencies"):
        check(named(late_position), "fsdp", precision="bf16", judge=judge)


def test_a_cast_within_rounding_agrees_and_so_does_an_engine_that_keeps_the_buffer():
    assert "agrees" in str(check(named(early_position), "fsdp", precision="bf16"))
    assert "agrees" in str(check(named(late_position), "fsdp2", precision="bf16"))


def test_casts_that_break_the_model_are_named_with_the_line():
    with pytest.raises(CannotJudge, match=rf"fsdp2's casts break.*{__file__}, line") as caught:
        check(named(with_a_matrix_buffer), "fsdp2", precision="bf16")
    assert "Traceback" not in str(caught.value)


def test_a_last_input_is_cast_like_the_others():
    assert "agrees" in str(check(named(without_a_label), "fsdp2", precision="bf16"))


def test_a_crash_in_evaluation_is_reported_beside_the_verdict_on_training():
    result = check(named(evaluating_past_its_layer), "fsdp2", options={"wrap": "layers"})
    assert "agrees" in str(result)
    assert "EVALUATION CRASHES: RuntimeError" in str(result)


def test_fsdp_leaves_batch_norm_in_fp32_unless_it_is_mended():
    as_it_is, mended = (
        check(named(with_batch_norm), "fsdp", precision="bf16", mend=mend) for mend in (False, True)
    )
    assert as_it_is.case.id == f"{mended.case.id}-unmended"
    assert "helped" not in str(as_it_is)
    assert "we helped the engine: batch norm was cast" in str(mended)
    assert "--mend" in mended.command
    assert "mend" not in as_it_is.command


def test_fsdp2_mixes_up_a_routed_models_parameters_unless_it_is_mended():
    with pytest.raises(Divergence, match="experts"):
        check("moe", "fsdp2", options={"wrap": "root"})
    mended = check("moe", "fsdp2", options={"wrap": "root"}, mend=True)
    assert "we helped the engine: reduce_scatter_unused_params" in str(mended)


def test_what_only_help_gets_past_is_met_and_the_help_offered():
    with pytest.raises(CannotJudge, match=r"casts break(.*\n)*With --mend we help"):
        check(named(with_batch_norm), "fsdp2", precision="bf16")


@needs_colossalai
def test_an_option_that_mends_is_off_unless_asked_for():
    def mends(**settings):
        case = make_case("simple_net", "colossalai-fsdp", optimizer="adamw", **settings)
        return ColossalFSDP.options_of(case)["mend_adamw"]

    assert not mends(options={})
    assert mends(options={}, mend=True)
    assert mends(options={"mend_adamw": True})


class NeverWaitsForItsWeights(ColossalZero):
    def __init__(self, job):
        super().__init__(job)
        self.model.op_hooks[0].pre_forward = lambda parameters: None


@needs_colossalai
def test_our_own_waits_hide_none_that_the_engine_lacks():
    case = make_case("simple_net", "colossalai-zero", {"overlap_allgather": True})
    assert not run_case(case).verdict.findings
    assert run_case(case, NeverWaitsForItsWeights).verdict.findings


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (constant_loss, "reaches no parameter"),
        (zero_gradient, "gradient of the model's loss is zero"),
        (nan_loss, "loss is nan"),
        (all_frozen, "no parameter that needs a gradient"),
    ],
)
def test_a_model_with_nothing_to_judge_says_why(model, reason):
    with pytest.raises(CannotJudge, match=f"{reason}.*nothing to judge"):
        check(named(model), "ddp", judge="loose")


@pytest.mark.parametrize(
    ("model", "world_size", "note"),
    [
        (named(one_input), 2, "every batch gives the model the same gradient"),
        (named(mostly_dead), 2, "shows little for 3 of 4 tensors"),
        ("simple_net", 1, "one rank shards and reduces nothing"),
    ],
)
def test_an_agreement_that_shows_little_says_so(model, world_size, note):
    assert note in str(check(model, "ddp", world_size=world_size))


@pytest.mark.parametrize("name", ["steps", "accumulate", "world_size", "seed"])
def test_a_count_past_its_limit_is_refused(name):
    with pytest.raises(UsageError, match=f"{name} must be .* up to [\\d,]+, not more"):
        check("simple_net", "ddp", **{name: 10**5000})


def test_more_ranks_than_the_memory_holds_are_refused_for_any_model():
    with pytest.raises(CannotJudge, match="4096 ranks need about"):
        check("simple_net", "ddp", world_size=4096)


def test_a_timeout_that_was_set_stands_even_if_it_is_the_default():
    case = make_case("simple_net", "ddp", {}, steps=1000)
    assert patience_for(case) > 300
    with settings.overridden(timeout=float("300")):
        assert patience_for(case) == 300


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("mask", torch.full((4, 6), -torch.inf).triu(2))

    def forward(self, x):
        return (super().forward(x) + self.mask).softmax(-1)


def masked():
    return parts(Masked)


class ClearsTheMask(DDP):
    def step(self, micro_batches):
        super().step(micro_batches)
        self.job.model.mask.zero_()


def test_a_masks_infinities_must_stay():
    check(named(masked), "ddp")
    finding = run_case(make_case(named(masked), "ddp", {}), ClearsTheMask).verdict.findings[0]
    assert (finding.quantity, finding.tensors) == ("buffers", ("mask",))


def starts_at_zero():
    def build():
        model = mlp()
        nn.init.zeros_(model[2].weight)
        return model

    return parts(build)


def test_the_free_running_ddp_steps_a_gradient_that_is_zero():
    assert check(named(starts_at_zero), "ddp", judge="loose").verdict.comparisons


class RandomFeatures(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("mix", torch.randn(6, 6))

    def forward(self, x):
        return super().forward(x @ self.mix).tanh()


def random_buffers():
    return parts(lambda: nn.Sequential(*(RandomFeatures() for _ in range(4))))


def test_the_references_take_the_buffers_of_a_pipelines_other_stages():
    result = check(
        named(random_buffers), "fsdp2", options={"parallelism": "pp"}, seed=3, accumulate=2
    )
    assert result.verdict.comparisons
