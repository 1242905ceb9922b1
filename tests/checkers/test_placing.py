"""Hand-written shards are placed in the baseline's tensors, on recordings made up in memory."""

import typing
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from made_up_runs import STORE, drawn, forward, judged, parts, rank, recording, shard
from msgspec.structs import fields, replace

from harness.checkers.base import Compared, Doubt
from harness.checkers.initial_weights import InitialWeights
from harness.events.tensors import Keep
from harness.judge.slices import Slice
from harness.judge.tensors import holds
from harness.judge.verdict import CannotJudge
from harness.placing.confirming import confirm
from harness.placing.held import has_distinct_ranks, has_the_same_tensors, idle_copies
from harness.placing.renaming import NAMED_FIELDS, renamed, until_another_layout
from harness.placing.search import placements
from harness.placing.translating import translated
from harness.scripts.forced_weights import ForcedWeights
from harness.scripts.placed_results import as_far_as_confirmed, without_a_baseline


def model(seed=0, **shapes):
    """Vectors are constant, as biases and gains are. A double underscore stands for a dot."""
    return {
        name.replace("__", "."): drawn(*shape, seed=100 * seed + index)
        if len(shape) > 1
        else torch.zeros(shape)
        for index, (name, shape) in enumerate(shapes.items())
    }


def gradients_of(weights, seed=7):
    return {n: drawn(*w.shape, seed=1000 * seed + i) for i, (n, w) in enumerate(weights.items())}


def one_rank(weights, gradients=None, sample=0, loss=1.0, **more):
    gradients = gradients_of(weights) if gradients is None else gradients
    began, stepped = rank(
        weights,
        passes=[] if sample is None else [forward(sample)],
        began={"losses": [] if loss is None else [loss], "with_gradient": frozenset(gradients)},
        **more,
    )
    kept = {name: STORE.add_gradient(Slice.of(g), Keep.VALUES) for name, g in gradients.items()}
    return began, replace(stepped, gradients=kept)


def cut_run(cut, weights, gradients, ranks=2, **more):
    """`cut` takes whole tensors and a rank, and returns what that rank holds."""
    return recording([one_rank(cut(weights, r), cut(gradients, r), **more) for r in range(ranks)])


def whole_run(weights, gradients=None, **more):
    return recording(one_rank(weights, gradients, **more), is_baseline=True)


def baseline_as_placed(placement, baseline):
    return translated(renamed(baseline, placement.baseline_names), placement)


def assert_is_right(placement, weights, baseline):
    """The baseline is given these weights, and its gradient comes back as the command has it."""
    forced = ForcedWeights.of_a_placement(placement).before
    assert forced.keys() == weights.keys()
    for name, whole in weights.items():
        assert torch.equal(forced[name][1].read(STORE), whole), name
    ours, theirs = placement.command.steps[0], baseline_as_placed(placement, baseline).steps[0]
    for name in ours.gradients:
        assert torch.equal(ours.gradient(name).sketch, theirs.gradient(name).sketch), name


def sections(tensor, sizes, r):
    return torch.cat([section.chunk(2)[r] for section in tensor.split(sizes)])


MLP = {"up__weight": (24, 8), "up__bias": (24,), "down__weight": (8, 24), "down__bias": (8,)}
QKV = {"q__weight": (8, 8), "k__weight": (4, 8), "v__weight": (4, 8)}
FUSED = {"qkv__weight": (16, 8), "qkv__bias": (16,), "out__weight": (8, 8)}
LAYERS = {
    f"layers__{n}__{name}": shape
    for n in range(4)
    for name, shape in (("norm__weight", (8,)), ("linear__weight", (8, 8)), ("linear__bias", (8,)))
}
EXPERTS = {"router__weight": (4, 8)} | {f"experts__{n}__weight": (6, 8) for n in range(4)}
SEQUENTIAL = {"0__weight": (8, 8), "1__weight": (8,), "2__weight": (8, 8), "3__weight": (8,)}
NAMED = {"words__weight": (9, 8), "mix__weight": (8, 8), "ln__weight": (8,), "head__weight": (9, 8)}


def megatron_mlp(t, r):
    columns = {name: t[name].chunk(2)[r] for name in ("up.weight", "up.bias")}
    return t | columns | {"down.weight": t["down.weight"].chunk(2, 1)[r]}


def interleaved(t, r):
    return t | {"up.weight": t["up.weight"][r::2], "up.bias": t["up.bias"][r::2]}


def transposed(t, r):
    return {name: tensor.t() for name, tensor in megatron_mlp(t, r).items()}


def on_both_axes(t, r):
    return t | {"up.weight": t["up.weight"].chunk(2)[r // 2].chunk(2, 1)[r % 2]}


def flat(t, r):
    return {n: w.flatten().chunk(2)[r] if w.ndim > 1 else w for n, w in t.items()}


def fuses(t, r):
    return {"qkv.weight": torch.cat([tensor.chunk(2)[r] for tensor in t.values()])}


def grouped_queries(t, r):
    fused = {name: sections(t[name], (8, 4, 4), r) for name in ("qkv.weight", "qkv.bias")}
    return fused | {"out.weight": t["out.weight"].chunk(2, 1)[r]}


def splits(t, r):
    q, k, v = (section.chunk(2)[r] for section in t["qkv.weight"].split((8, 4, 4)))
    return {"q.weight": q, "k.weight": k, "v.weight": v}


def padded(t, r):
    return {"words.weight": F.pad(t["words.weight"], (0, 0, 0, 3)).chunk(2)[r]}


def renumbered(numbers_of, word):
    def cut(t, r):
        held = {name: tensor for name, tensor in t.items() if not name.startswith(word)}
        for new, old in enumerate(numbers_of(r)):
            prefix = f"{word}.{old}."
            named = ((n.removeprefix(prefix), w) for n, w in t.items() if n.startswith(prefix))
            held |= {f"{word}.{new}.{name}": tensor for name, tensor in named}
        return held

    return cut


stages = renumbered(lambda r: (2 * r, 2 * r + 1), "layers")
stages_in_turns = renumbered(lambda r: (r, r + 2), "layers")
experts = renumbered(lambda r: (2 * r, 2 * r + 1), "experts")


def stacked(t, r):
    weights = torch.stack([t[f"experts.{n}.weight"].t() for n in (2 * r, 2 * r + 1)])
    return {"router.weight": t["router.weight"], "experts.weights": weights}


def in_sequentials(t, r):
    """Each stage is an `nn.Sequential` of half of the modules."""
    modules = list(dict.fromkeys(name.rpartition(".")[0] for name in t))
    half = len(modules) // 2
    return {
        number + name.removeprefix(module): tensor
        for number, module in zip("0123", modules[r * half : (r + 1) * half], strict=False)
        for name, tensor in t.items()
        if name.startswith(f"{module}.")
    }


@pytest.mark.parametrize(
    ("shapes", "cut", "ranks"),
    [
        (MLP, megatron_mlp, 2),
        (MLP, interleaved, 2),
        (MLP, transposed, 2),
        (MLP, on_both_axes, 4),
        (MLP, flat, 2),
        (QKV, fuses, 2),
        (FUSED, grouped_queries, 2),
        ({"qkv__weight": (16, 8)}, splits, 2),
        ({"words__weight": (13, 8)}, padded, 2),
        (LAYERS, stages, 2),
        (LAYERS, stages_in_turns, 2),
        (EXPERTS, experts, 2),
        (EXPERTS, stacked, 2),
        (SEQUENTIAL, in_sequentials, 2),
        (NAMED, in_sequentials, 2),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_shards_are_found_by_their_values(shapes, cut, ranks):
    weights = model(**shapes)
    gradients = gradients_of(weights)
    baseline = whole_run(weights, gradients)
    (placement,) = placements(cut_run(cut, weights, gradients, ranks), baseline, layout=None)
    assert not placement.guessed
    assert_is_right(placement, weights, baseline)


@pytest.mark.parametrize(
    ("shapes", "cut"),
    [
        (MLP, megatron_mlp),
        (FUSED, grouped_queries),
        ({"words__weight": (13, 8)}, padded),
        (LAYERS, stages),
        (LAYERS, stages_in_turns),
        (EXPERTS, experts),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_of_the_guesses_for_other_weights_only_the_right_one_is_confirmed(shapes, cut):
    weights = model(**shapes)
    gradients = gradients_of(weights)
    command, baseline = cut_run(cut, weights, gradients), whole_run(weights, gradients, loss=1.01)
    guesses = list(placements(command, whole_run(model(seed=1, **shapes)), layout=None))
    assert all(guess.guessed for guess in guesses)
    (right,) = [g for g in guesses if not confirm(g, baseline_as_placed(g, baseline)).unconfirmed]
    assert_is_right(right, weights, baseline)


def test_layers_that_start_as_clones_go_by_their_order():
    weights = model(**LAYERS)
    weights |= {name: weights["layers.0.linear.weight"] for name in weights if "r.w" in name}
    gradients = gradients_of(weights)
    ranks = [one_rank(stages(weights, r), stages(gradients, r)) for r in range(2)]
    baseline = whole_run(weights, gradients)
    assert_is_right(next(placements(recording(ranks), baseline, None)), weights, baseline)


def test_the_values_prove_the_cut_of_layers_that_start_as_clones():
    layer = model(**FUSED)
    weights = {f"layers.{n}.{name}": tensor for n in range(2) for name, tensor in layer.items()}
    gradients = gradients_of(weights)

    def cut(t, r):
        layers = [grouped_queries({k: t[f"layers.{n}.{k}"] for k in layer}, r) for n in range(2)]
        return {f"layers.{n}.{name}": layers[n][name] for n in range(2) for name in layer}

    baseline = whole_run(weights, gradients)
    (placement,) = placements(cut_run(cut, weights, gradients), baseline, layout=None)
    assert not placement.guessed
    assert_is_right(placement, weights, baseline)


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_zero_biases_of_stacked_experts_go_with_their_weights(ranks):
    weights = model(w1=(4, 8, 12), w2=(4, 12, 8))
    weights |= {"b1": torch.zeros(4, 12), "b2": torch.zeros(4, 1, 8)}
    gradients = gradients_of(weights)

    def cut(t, r):
        return {name: stack[r::ranks] for name, stack in t.items()}

    baseline = whole_run(weights, gradients)
    (placement,) = placements(cut_run(cut, weights, gradients, ranks), baseline, layout=None)
    assert not placement.guessed
    assert_is_right(placement, weights, baseline)


def test_the_place_of_stacked_experts_that_start_as_clones_stays_a_guess():
    weights = {"experts.w": drawn(8, 12).repeat(4, 1, 1)}
    command = cut_run(
        lambda t, r: {"experts.w": t["experts.w"][r::2]}, weights, gradients_of(weights)
    )
    assert next(placements(command, whole_run(weights), layout=None)).guessed


def test_experts_that_ddp_has_made_alike_are_still_placed():
    weights = model(**EXPERTS)
    command = recording([one_rank(experts(weights, 0), sample=r) for r in range(2)])
    placement = next(placements(command, whole_run(weights), layout=None))
    assert placement.command.steps[0].before.ranks("experts.3.weight") == [1]


def test_experts_that_get_no_token_are_no_idle_copies():
    weights = model(**EXPERTS)
    gradients = gradients_of(weights)
    ranks = []
    for r in range(2):
        used = {n: g for n, g in experts(gradients, r).items() if n != f"experts.{r}.weight"}
        ranks.append(one_rank(experts(weights, r), used, sample=r))
    (placement,) = placements(recording(ranks), whole_run(weights, gradients), layout=None)
    assert placement.pieces.keys() == weights.keys()


def test_stages_that_take_the_same_layers_do_not_agree():
    weights = model(**LAYERS)
    gradients = gradients_of(weights)
    first = stages(weights, 0)
    ranks = [one_rank(first, stages(gradients, r), after=stages(gradients, r)) for r in range(2)]
    baseline = whole_run(weights, gradients)
    placement = next(placements(recording(ranks), baseline, layout=None))
    results = as_far_as_confirmed([], placement, baseline_as_placed(placement, baseline))
    assert any(isinstance(r, Doubt) and "layers.2.linear.weight" in r.text for r in results)


def test_a_parameter_without_elements():
    weights = model(**MLP, placeholder=(0,))
    gradients = gradients_of(model(**MLP))
    ranks = [one_rank(megatron_mlp(weights, r), megatron_mlp(gradients, r)) for r in range(2)]
    (placement,) = placements(recording(ranks), whole_run(weights, gradients), layout=None)
    assert_is_right(placement, weights, whole_run(weights, gradients))


def test_a_weight_that_stages_tie_is_one_tensor_with_two_replicas():
    words, middle = drawn(12, 8), drawn(8, 8, seed=1)
    first = one_rank({"words.weight": words, "middle.weight": middle}, loss=None)
    command = recording([first, one_rank({"head.weight": words}, sample=None)])
    began, stepped = one_rank({"words.weight": words, "middle.weight": middle})
    began = replace(began, first_names=began.first_names | {"head.weight": "words.weight"})
    (placement,) = placements(command, recording((began, stepped)), layout=None)
    step = placement.command.steps[0]
    assert step.before.ranks("words.weight") == [0, 1]
    assert step.topology.groups[1].pipeline == (0, 1)


def test_a_tied_weight_that_starts_apart_on_the_last_stage_is_no_guess():
    weights = model(words__weight=(12, 8), middle__weight=(8, 8))
    last = one_rank({"head.weight": drawn(12, 8, seed=5)}, sample=None)
    began, stepped = one_rank(weights)
    began = replace(began, first_names=began.first_names | {"head.weight": "words.weight"})
    command = recording([one_rank(weights, loss=None), last])
    placement = next(placements(command, recording((began, stepped)), layout=None))
    assert "words.weight" in placement.certain
    assert placement.command.steps[0].before.unequal_replicas("words.weight") == [(1, 0)]


@pytest.mark.parametrize(("loss", "is_confirmed"), [(1.0, True), (1.02, False)])
def test_the_losses_vouch_for_an_expert_that_gets_no_token(loss, is_confirmed):
    weights = model(**EXPERTS)
    gradients = {n: g for n, g in gradients_of(weights).items() if n != "experts.3.weight"}
    command = cut_run(experts, weights, gradients)
    placement = next(placements(command, whole_run(model(seed=1, **EXPERTS)), layout=None))
    baseline = baseline_as_placed(placement, whole_run(weights, gradients, loss=loss))
    assert (not confirm(placement, baseline).unconfirmed) == is_confirmed


def test_one_hand_written_layout_is_the_baseline_of_another():
    weights = model(**LAYERS)
    gradients = gradients_of(weights)

    def rows(t, r):
        return {name: w.chunk(2)[r] if "linear" in name else w for name, w in t.items()}

    baseline = recording(
        [one_rank(stages(weights, r), stages(gradients, r), sample=r or None) for r in range(2)]
    )
    (placement,) = placements(cut_run(rows, weights, gradients), baseline, layout=None)
    ours, theirs = placement.command.steps[0], baseline_as_placed(placement, baseline).steps[0]
    assert len(ours.gradients) == 4 * (1 + 2 + 2)
    assert all(torch.equal(ours.gradient(n).sketch, theirs.gradient(n).sketch) for n in ours.before)


def test_shards_that_fsdp_has_cut_again():
    weights = model(**MLP)
    gradients = gradients_of(weights)

    def cut(t, r):
        return {name: shard(tensor, r // 2) for name, tensor in megatron_mlp(t, r % 2).items()}

    ranks = [one_rank(cut(weights, r), cut(gradients, r), sample=r // 2) for r in range(4)]
    baseline = whole_run(weights, gradients)
    (placement,) = placements(recording(ranks), baseline, layout=None)
    assert_is_right(placement, weights, baseline)
    topology = placement.command.steps[0].topology
    assert (topology.data_ranks, topology.tensor_group(3)) == ([0, 2], (2, 3))
    assert "down.weight[:, 12:24]" in placement.pieces


def test_layers_that_a_stage_builds_and_never_runs_are_left_out():
    weights = model(**LAYERS)
    gradients = gradients_of(weights)
    used = [{n: g for n, g in gradients.items() if int(n.split(".")[1]) // 2 == r} for r in (0, 1)]
    command = recording([one_rank(weights, used[0], loss=None), one_rank(weights, used[1])])
    assert has_distinct_ranks(command)
    (placement,) = placements(command, whole_run(weights, gradients), layout=None)
    assert placement.command.steps[0].before.ranks("layers.3.linear.weight") == [1]


def test_a_stage_may_have_no_gradient_at_first_behind_a_head_of_zeros():
    weights = model(words__weight=(9, 8), head__weight=(9, 8))
    words, head = ({name: gradient} for name, gradient in gradients_of(weights).items())
    steps = ([one_rank(weights, g, loss=None), one_rank(weights, head)] for g in ({}, words))
    assert idle_copies(recording(*steps)) == {(0, "head.weight"), (1, "words.weight")}


def test_replicas_that_start_apart_stay_replicas():
    command = recording([one_rank(model(seed=r, **MLP), sample=r) for r in range(2)])
    (placement,) = placements(command, whole_run(model(**MLP)), layout=None)
    assert placement.changes_nothing
    assert placement.command.steps[0].before.unequal_replicas("up.weight") == [(1, 0)]


def test_what_cannot_be_placed_is_named():
    command = cut_run(fuses, model(**QKV), gradients_of(model(**QKV)))
    with pytest.raises(CannotJudge, match=r"qkv.weight \[8, 8\].*--layout file.py:function"):
        next(placements(command, whole_run(model(seed=1, **QKV)), layout=None))


def test_layers_that_are_on_no_stage_are_named():
    weights = model(**LAYERS)
    command = cut_run(renumbered(lambda r: [r], "layers"), weights, gradients_of(weights))
    with pytest.raises(
        CannotJudge, match=r"the command lacks: layers\.2\.linear\.weight, layers\.3"
    ):
        next(placements(command, whole_run(weights), layout=None))


def test_elements_that_only_the_baseline_trains_are_no_padding():
    weights = model(words__weight=(16, 8))
    command = recording(one_rank({"words.weight": weights["words.weight"][:13]}))
    assert not has_the_same_tensors(command, whole_run(weights))
    with pytest.raises(CannotJudge, match="cannot be placed"):
        next(placements(command, whole_run(weights), layout=None))


@pytest.mark.parametrize(
    ("returned", "error"),
    [
        ("torch.cat([whole.chunk(2)[rank] for whole in baseline.values()])", None),
        ("baseline['q.weight'] / 3", "changed the values"),
        (
            "baseline['k.weight']",
            r"gave the shape \(4, 8\), and not a tensor of the shape \(8, 8\)",
        ),
        ("baseline['lost']", "for qkv.weight on rank 0, failed with KeyError"),
    ],
)
def test_the_users_function(tmp_path, returned, error):
    file = tmp_path / "cuts.py"
    file.write_text(f"import torch\ndef cut(name, rank, baseline):\n    return {returned}\n")
    weights = model(**QKV)
    gradients = gradients_of(weights)
    found = placements(
        cut_run(fuses, weights, gradients), whole_run(model(seed=1, **QKV)), f"{file}:cut"
    )
    if error:
        with pytest.raises(CannotJudge, match=error):
            next(found)
    else:
        placement = next(found)
        assert placement.guessed == placement.pieces.keys()  # it may be wrong too
        assert_is_right(placement, weights, whole_run(weights, gradients))


@pytest.mark.parametrize(("loss", "is_confirmed"), [(1.0, True), (0.5, True), (1.02, False)])
def test_a_wrong_gradient_in_a_guessed_place_counts_only_if_the_loss_is_right(loss, is_confirmed):
    weights = model(**MLP)
    command = cut_run(megatron_mlp, weights, gradients_of(weights, seed=1))
    placement = next(placements(command, whole_run(model(seed=1, **MLP)), layout=None))
    baseline = baseline_as_placed(placement, whole_run(weights, loss=loss))
    finding = Compared(command.steps[0].moment, holds("gradient", "up.weight[0:12]", False, "no"))
    results = as_far_as_confirmed([finding], placement, baseline)
    assert (finding in results) == is_confirmed
    assert any(isinstance(r, Doubt) and "up.weight" in r.text for r in results) != is_confirmed


@pytest.mark.parametrize("is_repeated", [False, True])
def test_shards_that_are_drawn_alike(is_repeated):
    weights = model(**MLP)
    gradients = gradients_of(weights)
    ranks = [
        one_rank(megatron_mlp(weights, 0 if is_repeated else r), megatron_mlp(gradients, r))
        for r in range(2)
    ]
    placement = next(placements(recording(ranks), whole_run(model(seed=1, **MLP)), layout=None))
    began, stepped = one_rank(weights)
    first = recording((replace(began, initial_weights=parts(model(seed=1, **MLP))), stepped))
    baseline = SimpleNamespace(
        run=baseline_as_placed(placement, first),
        was_forked=False,
        rerun=lambda how: nullcontext(baseline_as_placed(placement, whole_run(model(2, **MLP)))),
    )
    result = judged(InitialWeights, placement.command, baseline)
    assert result.faults == [("initial weights", 1, "shards_drawn_alike")] * is_repeated


def test_without_a_baseline_shards_are_told_from_replicas():
    weights = model(**MLP, head__weight=(4, 8))
    run, results = without_a_baseline(cut_run(megatron_mlp, weights, gradients_of(weights)))
    assert not results
    replicated = [name for name in run.steps[0].before if len(run.steps[0].before.ranks(name)) > 1]
    assert replicated == ["down.bias", "head.weight"]


def test_without_a_baseline_experts_might_be_replicas_that_parted():
    weights = model(**EXPERTS)
    gradients = gradients_of(weights)
    ranks = [one_rank(experts(weights, r), experts(gradients, r), sample=r) for r in range(2)]
    _, (doubt,) = without_a_baseline(recording(ranks))
    assert "experts.0.weight" in doubt.text


def test_a_resume_into_other_hand_written_shards_is_not_judged():
    weights = model(**MLP)
    later = [one_rank(megatron_mlp(weights, r), sample=1) for r in range(2)]
    run = until_another_layout(recording(one_rank(weights), later, resume_at=2))
    assert len(run.steps) == 1
    assert "resumes in another layout" in run.doubt


@pytest.mark.parametrize("event", NAMED_FIELDS)
def test_every_field_that_names_parameters_is_renamed(event):
    by_name = {f.name for f in fields(event) if typing.get_origin(f.type) in (dict, frozenset)}
    assert by_name - {"first_names", "buffers"} == set(NAMED_FIELDS[event])
