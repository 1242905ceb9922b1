"""Column and row parallel linear layers against the whole layer, forward and backward."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from harness import DistEnv, Divergence, assert_agrees
from harness.engines.standins import gloo_lists
from suites.layouts import MESH_SHAPE, part_of, require_equal
from suites.meshes import (
    colossalai_mesh,
    on_colossalai_mesh,
    on_torch_mesh,
    torch_mesh,
)
from suites.requirements import needs
from suites.unsharded_linear import LinearLayouts, UnshardedLinear, results_of

# What S stands for below. The pairs of S0 are ranks 0 and 2, 1 and 3: not their group ranks.
pytestmark = pytest.mark.parametrize("split", ["S0", "S01"], ids=["pairs", "all-four"])


@dataclass(frozen=True)
class Layer:
    kind: str
    input: str
    output: str
    options: dict[str, Any] = field(default_factory=dict)
    bias: bool = True
    in_features: int = 12
    out_features: int = 16
    dtype: torch.dtype | None = None

    def layouts(self, split: str) -> LinearLayouts:
        weight, bias = {"column": ("SR", "S"), "row": ("RS", "R")}[self.kind]
        layouts = (self.input, weight, bias, self.output)
        return LinearLayouts(*(layout.replace("S", split) for layout in layouts))

    def whole(self, dist_env: DistEnv) -> UnshardedLinear:
        return UnshardedLinear(
            (4, 8, self.in_features), self.out_features, dist_env.device, self.bias, self.dtype
        )


Pass = Callable[[DistEnv, Layer, str], dict[str, Tensor]]


def each(layers: dict[str, Layer]) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("layer", layers.values(), ids=list(layers))


SPLIT_GATHER = {"seq_parallel_mode": "split_gather"}
RING = {"seq_parallel_mode": "ring"}
SEQUENCE_FIRST = {"seq_parallel_dim": 0}
ZERO_BUBBLE = {"use_zbv": True}

COLOSSALAI_LAYERS = {
    "column": Layer("column", "RRR", "RRS"),
    "column-no-bias": Layer("column", "RRR", "RRS", bias=False),
    "column-gather-output": Layer("column", "RRR", "RRR", {"gather_output": True}),
    "column-skip-bias-add": Layer("column", "RRR", "RRS", {"skip_bias_add": True}),
    "column-zero-bubble": Layer("column", "RRR", "RRS", ZERO_BUBBLE),
    "column-split-gather": Layer("column", "RSR", "RRS", SPLIT_GATHER),
    "column-split-gather-dim0": Layer("column", "SRR", "RRS", SPLIT_GATHER | SEQUENCE_FIRST),
    "column-split-gather-zero-bubble": Layer("column", "RSR", "RRS", SPLIT_GATHER | ZERO_BUBBLE),
    "row": Layer("row", "RRS", "RRR"),
    "row-no-bias": Layer("row", "RRS", "RRR", bias=False),
    "row-whole-input": Layer("row", "RRR", "RRR", {"parallel_input": False}),
    "row-skip-bias-add": Layer("row", "RRS", "RRR", {"skip_bias_add": True}),
    "row-zero-bubble": Layer("row", "RRS", "RRR", ZERO_BUBBLE),
    "row-split-gather": Layer("row", "RRS", "RSR", SPLIT_GATHER),
    "row-split-gather-dim0": Layer("row", "RRS", "SRR", SPLIT_GATHER | SEQUENCE_FIRST),
    "row-split-gather-zero-bubble": Layer("row", "RRS", "RSR", SPLIT_GATHER | ZERO_BUBBLE),
    "row-ring": Layer("row", "RRS", "RSR", RING),
}
COLUMN_RING = Layer("column", "RSR", "RRS", RING)

TORCH_LAYERS = {
    "column": Layer("column", "RRR", "RRS"),
    "column-no-bias": Layer("column", "RRR", "RRS", bias=False),
    "column-gather-output": Layer("column", "RRR", "RRR"),
    "column-sequence": Layer("column", "RSR", "RRS"),
    "column-uneven": Layer("column", "RRR", "RRS", out_features=7),
    "row": Layer("row", "RRS", "RRR"),
    "row-no-bias": Layer("row", "RRS", "RRR", bias=False),
    "row-whole-input": Layer("row", "RRR", "RRR"),
    "row-sequence": Layer("row", "RRS", "RSR"),
    "row-uneven": Layer("row", "RRR", "RRR", in_features=7),
}


def colossalai_module(dist_env: DistEnv, layer: Layer, split: str) -> Any:
    from colossalai.shardformer.layer import Linear1D_Col, Linear1D_Row

    gloo_lists.install(dist_env.device)
    group = {"S0": colossalai_mesh(dist_env).get_process_group(0), "S01": dist.group.WORLD}[split]
    parallel = {"column": Linear1D_Col, "row": Linear1D_Row}[layer.kind]
    return parallel.from_native_module(layer.whole(dist_env).module(), group, **layer.options)


def run_colossalai(dist_env: DistEnv, layer: Layer, split: str) -> dict[str, Tensor]:
    from colossalai.pipeline.weight_grad_store import WeightGradStore

    module = colossalai_module(dist_env, layer, split)
    whole, layouts = layer.whole(dist_env), layer.layouts(split)
    features = part_of(whole.input, layouts.input, dist_env.rank).requires_grad_()
    output = module(features)
    if module.skip_bias_add:
        product, bias = output
        output = product + bias
    output.backward(part_of(whole.output_gradient, layouts.output, dist_env.rank))
    if module.use_zbv:  # the pipeline schedule's job: compute the weight gradients that it put off
        WeightGradStore.flush()
        WeightGradStore.pop()
    # Each rank has this gradient for its part of the sequence only. The hybrid plugin never sums
    # them, which is the ledger's colossalai-hybrid-sequence-parallel-row-bias.
    if layer.kind == "row" and module.seq_parallel_mode:
        dist.all_reduce(module.bias.grad, group=module.process_group)
    return results_of(output, {"input": features, **dict(module.named_parameters())})


def expected(dist_env: DistEnv, layer: Layer, split: str) -> dict[str, Tensor]:
    return layer.whole(dist_env).expected(layer.layouts(split), dist_env.rank)


def require_right(run: Pass, dist_env: DistEnv, layer: Layer, split: str) -> None:
    """Exactly on integers, and but for rounding on real numbers in bf16."""
    require_equal(run(dist_env, layer, split), expected(dist_env, layer, split))
    assert_agrees(
        run(dist_env, replace(layer, dtype=torch.bfloat16), split),
        lambda dtype: expected(dist_env, replace(layer, dtype=dtype), split),
    )


def known_bug(cause: str, reproducer: str) -> pytest.MarkDecorator:
    reason = f"{cause}; see suites/reproducers/{reproducer}"
    return pytest.mark.xfail(raises=Divergence, strict=True, reason=reason)


@needs("colossalai")
@on_colossalai_mesh
class TestColossalAI:
    @each(COLOSSALAI_LAYERS)
    def test_forward_and_backward(self, dist_env: DistEnv, layer: Layer, split: str) -> None:
        require_right(run_colossalai, dist_env, layer, split)

    @pytest.mark.parametrize(
        "name",
        [
            "output",
            "input gradient",
            "bias gradient",
            pytest.param(
                "weight gradient",
                marks=known_bug(
                    "the ring saves the wrong input", "colossalai_ring_linear_gradient.py"
                ),
            ),
        ],
        ids=lambda name: name.replace(" ", "-"),
    )
    def test_column_ring(self, dist_env: DistEnv, name: str, split: str) -> None:
        require_equal(
            {name: run_colossalai(dist_env, COLUMN_RING, split)[name]},
            {name: expected(dist_env, COLUMN_RING, split)[name]},
        )

    @pytest.mark.parametrize(
        "layer",
        [
            pytest.param(Layer("row", "RRS", "RRR", {"stream_chunk_num": 2}), id="row-chunks"),
            *(
                pytest.param(
                    layer,
                    id=f"{layer.kind}-ring-dim0",
                    marks=known_bug(
                        "the ring ignores seq_parallel_dim", "colossalai_ring_linear_dim.py"
                    ),
                )
                for layer in (
                    Layer("column", "SRR", "RRS", RING | SEQUENCE_FIRST),
                    Layer("row", "RRS", "SRR", RING | SEQUENCE_FIRST),
                )
            ),
        ],
    )
    def test_inference(self, dist_env: DistEnv, layer: Layer, split: str) -> None:
        module = colossalai_module(dist_env, layer, split).eval()
        features = part_of(layer.whole(dist_env).input, layer.layouts(split).input, dist_env.rank)
        require_equal(
            {"output": module(features)}, {"output": expected(dist_env, layer, split)["output"]}
        )


def placement(layout: str) -> Placement:
    return Shard(layout.index("S")) if "S" in layout else Replicate()


def run_dtensor(dist_env: DistEnv, layer: Layer, split: str) -> dict[str, Tensor]:
    group = torch_mesh(dist_env.device, MESH_SHAPE if split == "S0" else (4,)).get_group(0)
    # A mesh of its own: torch 2.5.1 splits layers only over the last dimension of a larger one.
    mesh = DeviceMesh.from_group(group, dist_env.device.type)
    whole, layouts = layer.whole(dist_env), layer.layouts(split)
    style = ColwiseParallel if layer.kind == "column" else RowwiseParallel
    plan = style(input_layouts=placement(layer.input), output_layouts=placement(layer.output))
    module = parallelize_module(whole.module(), mesh, plan)

    features = part_of(whole.input, layouts.input, dist_env.rank).requires_grad_()
    output = module(features)
    output.backward(part_of(whole.output_gradient, layouts.output, dist_env.rank))
    results = results_of(output, {"input": features})
    for name, parameter in module.named_parameters():
        assert isinstance(parameter, DTensor)
        assert isinstance(parameter.grad, DTensor)
        gradient = parameter.grad.redistribute(mesh, parameter.placements)
        results[f"{name} gradient"] = gradient.to_local()
    return results


@on_torch_mesh
@each(TORCH_LAYERS)
def test_dtensor(dist_env: DistEnv, layer: Layer, split: str) -> None:
    require_right(run_dtensor, dist_env, layer, split)
