"""The registry, and the promises that the checks rely on every model to keep."""

import copy
import subprocess
import sys
from itertools import islice, pairwise

import pytest
import torch
from torch import nn

from components_to_test.moe import RARE_EXPERT
from components_to_test.registry import Registry, non_distributed_component_funcs
from harness.workload.objective import cast_floats

MODELS = non_distributed_component_funcs.names()


class Subject:
    """A registered model's components, and one backward pass over them."""

    def __init__(self, name):
        function = non_distributed_component_funcs.get_callable(name)
        self.builder, self.train, self.test, self.optimizer_class, self.criterion = function()

    def build(self, seed=0, checkpoint=False):
        torch.manual_seed(seed)
        return self.builder(checkpoint=checkpoint)

    def loss(self, model, batch=0):
        data, label = self.train[batch]
        dtype = next(model.parameters()).dtype
        data = cast_floats(data, dtype)
        output = model(**data) if isinstance(data, dict) else model(data)
        wide = torch.promote_types(dtype, torch.float32)
        if isinstance(output, torch.Tensor):
            return self.criterion(output.to(wide), label)
        return self.criterion({"logits": output["logits"].to(wide)}, label)

    def gradients(self, model, batch=0, autocast=None):
        model.zero_grad()
        with torch.autocast("cpu", dtype=autocast, enabled=autocast is not None):
            loss = self.loss(model, batch)
        loss.backward()
        return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def flat(gradients):
    return torch.cat([gradient.double().flatten() for gradient in gradients.values()])


@pytest.fixture(params=MODELS)
def subject(request):
    return Subject(request.param)


def test_a_registered_function_is_found_by_name_and_by_iteration():
    registry = Registry()
    assert registry.register(name="second")(max) is max
    registry.register(name="first")(min)
    assert registry.get_callable("second") is max
    assert registry.names() == ["first", "second"]
    assert list(registry) == [min, max]


def test_a_name_is_taken_once():
    registry = Registry()
    registry.register(name="net")(min)
    with pytest.raises(ValueError, match="'net' is already registered"):
        registry.register(name="net")(max)
    assert registry.get_callable("net") is min


def test_the_decorator_without_a_name_says_how_to_give_one():
    with pytest.raises(TypeError, match="name="):
        Registry().register(min)


def test_an_unknown_name_lists_the_valid_ones():
    with pytest.raises(KeyError, match=r"^unknown model 'gpt3'; choose from albert, .*simple_net"):
        non_distributed_component_funcs.get_callable("gpt3")


def test_only_the_transformers_models_need_transformers():
    script = """
import sys
sys.modules["transformers"] = None  # as if it were not installed
from components_to_test.registry import non_distributed_component_funcs as registry
for name in registry.names():
    try:
        registry.get_callable(name)()
    except ModuleNotFoundError:
        print(name)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert printed.split() == [
        *("albert", "beit", "bert", "gpt2", "llama", "llama_long", "llama_padded", "llava"),
        *("mistral", "mixtral", "t5"),
    ]


def test_every_model_names_its_fault_in_one_line():
    for function in non_distributed_component_funcs:
        assert function.__doc__.splitlines()[0].endswith("."), function.__module__


def test_weights_follow_the_seed_and_none_is_zero(subject):
    first, again, other = (subject.build(seed) for seed in (0, 0, 1))
    torch.testing.assert_close(first.state_dict(), again.state_dict(), rtol=0, atol=0)
    for name, parameter in first.named_parameters():
        assert (parameter != other.get_parameter(name)).all(), name
        assert (parameter != 0).all(), name


def test_batches_repeat_and_leave_the_global_generator_alone(subject):
    state = torch.get_rng_state()
    first, again = (list(islice(subject.train, 3)) for _ in range(2))
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(first, again, rtol=0, atol=0)


def test_no_batch_occurs_twice(subject):
    batches = [data for loader in (subject.train, subject.test) for data, _ in loader]
    batches = [data["input_ids"] if isinstance(data, dict) else data for data in batches]
    assert len(batches) == len(subject.train) + len(subject.test) == 2048
    assert {len(data) for data in batches} == {4}
    assert len({data.numpy().tobytes() for data in batches}) == len(batches)


def test_a_training_pass_draws_no_random_numbers(subject):
    model = subject.build()
    state = torch.get_rng_state()
    subject.gradients(model)
    assert model.training
    assert torch.equal(torch.get_rng_state(), state)


def test_checkpointing_saves_fewer_activations_and_changes_no_gradient(subject):
    def run(model):
        saved = []

        def count(tensor):
            saved.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            loss = subject.loss(model)
        loss.backward()  # outside, since reentrant recomputation saves what it recomputes
        return {name: p.grad for name, p in model.named_parameters()}, sum(saved)

    plain, saved_by_plain = run(subject.build())
    # A copy, which must recompute with its own weights and not the original's.
    checkpointed, saved = run(copy.deepcopy(subject.build(checkpoint=True)))
    assert saved < saved_by_plain
    torch.testing.assert_close(checkpointed, plain, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", ["cast", "autocast"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_half_precision_gradients_are_near_the_truth(subject, dtype, recipe):
    model = subject.build().to(dtype)
    truth = flat(subject.gradients(copy.deepcopy(model).double()))
    if recipe == "cast":
        rounded = flat(subject.gradients(model))
    else:
        rounded = flat(subject.gradients(model.float(), autocast=dtype))
    assert (rounded - truth).norm() < 0.02 * truth.norm()


def training_norms(subject, lr, steps):
    model = subject.build()
    optimizer = subject.optimizer_class(model.parameters(), lr=lr)
    for step in range(steps):
        yield flat(subject.gradients(model, step)).norm().item()
        optimizer.step()


def test_gradient_norms_stay_moderate_in_training(subject):
    norms = list(training_norms(subject, lr=2**-7, steps=10))
    assert all(0.3 < norm < 5 for norm in norms), norms


def test_a_high_learning_rate_stays_finite(subject):
    assert torch.tensor(list(training_norms(subject, lr=2**-5, steps=5))).isfinite().all()


@pytest.mark.parametrize("name", sorted(set(MODELS) - {"moe"}))
def test_only_the_intended_parameters_go_without_a_gradient(name):
    subject = Subject(name)
    model = subject.build()
    intended = {
        "alternating_branches": {"branches.0.weight", "branches.0.bias"},
        "hanging_param_model": {"unused.weight"},
        "lora": {f"{block}.0.base.{kind}" for block in "01" for kind in ("weight", "bias")},
    }
    intended["lora_bf16"] = intended["lora"]
    idle = dict(model.named_parameters()).keys() - subject.gradients(model).keys()
    tower = {each for each, _ in model.named_parameters() if "vision_tower" in each}
    assert idle == intended.get(name, tower)
    assert bool(tower) == (name == "llava")


@pytest.mark.parametrize(
    ("name", "layer"),
    [("repeated_computed_layers", "repeated"), ("albert", "albert.encoder.albert_layer_groups.0")],
)
def test_a_shared_layer_runs_twice(name, layer):
    subject = Subject(name)
    model = subject.build()
    calls = []
    model.get_submodule(layer).register_forward_hook(lambda *call: calls.append(call))
    subject.loss(model)
    assert len(calls) == 2


def test_gpt2_ties_its_head_to_its_embedding():
    model = Subject("gpt2").build()
    assert model.lm_head.weight is model.transformer.wte.weight


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("name", ["simple_net", "resnet", "lora", "awkward_shapes"])
def test_a_pipeline_can_cut_the_sequential_models(name, checkpoint):
    subject = Subject(name)
    model = subject.build(checkpoint=checkpoint)
    data, _ = subject.train[0]
    assert type(model) is nn.Sequential
    assert torch.equal(model[1:](model[:1](data)), model(data))


@pytest.mark.parametrize(
    ("name", "key"),
    [("llama_padded", "attention_mask"), ("llama_long", "position_ids"), ("llava", "pixel_values")],
)
def test_an_input_that_is_lost_changes_the_gradient(name, key):
    subject = Subject(name)
    model = subject.build()
    whole = flat(subject.gradients(model))
    data, label = subject.train[0]
    subject.train = [(data | {key: torch.ones_like(data[key])}, label)]
    assert (flat(subject.gradients(model)) - whole).norm() > 0.05 * whole.norm()


def test_mistral_sees_no_further_than_its_windows():
    subject = Subject("mistral")
    model, (tokens, _) = subject.build(), subject.train[0]
    other = torch.column_stack([(tokens[:, 0] + 1) % 37, tokens[:, 1:]])
    moved = (model(tokens).logits != model(other).logits).any(2).any(0)
    assert moved.tolist() == [True] * 5 + [False] * 3  # two layers, of two steps back each


@pytest.mark.parametrize("seed", range(6))
def test_mixtral_trains_with_its_routes_far_from_a_tie(seed):
    subject = Subject("mixtral")
    model = subject.build(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2**-5)
    for step in range(10):
        for scores in model(subject.train[step][0], output_router_logits=True).router_logits:
            best = scores.topk(3)
            assert (best.values[:, 1] - best.values[:, 2]).min() > 0.5  # bf16 moves them by 0.06
            assert len(best.indices[:, :2].unique()) == 4
        subject.gradients(model, step)
        optimizer.step()


def test_awkward_shapes_has_a_scalar_and_fewer_elements_than_ranks():
    shapes = {tuple(p.shape) for p in Subject("awkward_shapes").build().parameters()}
    assert shapes >= {(), (1,), (2,), (1, 13)}


@pytest.fixture(scope="module")
def experts_by_batch():
    subject = Subject("moe")
    model = subject.build()
    return [
        {int(name.split(".")[2]) for name in subject.gradients(model, batch) if "experts" in name}
        for batch in range(80)
    ]


def test_neighbouring_batches_use_different_pairs_of_experts(experts_by_batch):
    assert {len(experts) for experts in experts_by_batch} == {2}
    assert all(first != second for first, second in pairwise(experts_by_batch))


@pytest.mark.parametrize("batches_per_step", [1, 2, 3, 4, 6, 8, 16])
def test_an_expert_is_trained_and_then_used_by_no_rank(experts_by_batch, batches_per_step):
    used = [
        any(RARE_EXPERT in experts for experts in experts_by_batch[start:][:batches_per_step])
        for start in range(0, 3 * batches_per_step, batches_per_step)
    ]
    assert used[0]
    assert not all(used)
