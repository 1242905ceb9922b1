"""A linear layer on a 2x2 mesh, in six layouts: specs, outputs and gradients."""

from typing import Any

import pytest
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.functional import linear

from harness import DistEnv
from suites.layouts import entries, mesh_axes, part_of, require_equal
from suites.meshes import (
    colossalai_mesh,
    colossalai_spec,
    on_colossalai_mesh,
    on_torch_mesh,
    redistributed,
    torch_mesh,
    torch_placements,
    xfail_if_left_out,
)
from suites.requirements import needs
from suites.unsharded_linear import LinearLayouts, UnshardedLinear, results_of

INPUT_SHAPE = (2, 4, 8)
OUT_FEATURES = 16

# The input, the weight as it is multiplied (in, out), and the output.
TABLE = [
    ("RRR", "RS0", "RRS0"),
    ("S0RR", "RS1", "S0RS1"),
    ("S0RS1", "S1R", "S0RR"),
    ("RRS0", "S0R", "RRR"),
    ("RS0S1", "S1R", "RS0R"),
    ("RRS0", "S0S1", "RRS1"),
]


def stored_layouts(features: str, weight: str, output: str) -> LinearLayouts:
    split_in, split_out = entries(weight)
    return LinearLayouts(features, weight=split_out + split_in, bias=split_out, output=output)


pytestmark = pytest.mark.parametrize(
    "layouts",
    [stored_layouts(*row) for row in TABLE],
    ids=["{}x{}-{}".format(*row) for row in TABLE],
)


def operands(whole: UnshardedLinear) -> dict[str, Tensor]:
    assert whole.bias is not None
    return {"input": whole.input, "weight": whole.weight, "bias": whole.bias}


@needs("colossalai")
@on_colossalai_mesh
def test_colossalai(dist_env: DistEnv, layouts: LinearLayouts) -> None:
    from colossalai.tensor import d_tensor
    from colossalai.tensor.d_tensor.comm_spec import CollectiveCommPattern, CommSpec

    mesh = colossalai_mesh(dist_env)
    whole = UnshardedLinear(INPUT_SHAPE, OUT_FEATURES, dist_env.device)
    parts = {
        name: d_tensor.distribute_tensor(
            tensor.clone(), mesh, colossalai_spec(getattr(layouts, name))
        ).requires_grad_()
        for name, tensor in operands(whole).items()
    }

    def over(axes: list[int], pattern: Any, tensor: Tensor) -> Tensor:
        for axis in axes:
            groups = mesh.get_process_group_for_all_axes()
            tensor = CommSpec(pattern, groups, logical_process_axis=axis).covert_spec_to_action(
                tensor
            )
        return tensor

    # ColossalAI does not carry specs through `linear`, so the layouts say where to sum.
    sum_values = CollectiveCommPattern.ALLREDUCE_FWD_IDENTITY_BWD
    sum_gradients = CollectiveCommPattern.IDENTITY_FWD_ALLREDUCE_BWD
    batch_axes, sequence_axes, in_axes = mesh_axes(layouts.input)
    (out_axes,) = mesh_axes(layouts.bias)
    features = over(out_axes, sum_gradients, parts["input"])
    weight = over(batch_axes + sequence_axes, sum_gradients, parts["weight"])
    bias = over(batch_axes + sequence_axes, sum_gradients, parts["bias"])
    output = over(in_axes, sum_values, linear(features, weight)) + bias
    output.backward(part_of(whole.output_gradient, layouts.output, dist_env.rank))
    # The output has no spec to check. It gathers to the whole only if the expected one fits it.
    gathered = d_tensor.to_global(
        d_tensor.init_as_dtensor(
            output.detach(), mesh, colossalai_spec(layouts.output), whole.output_gradient.shape
        )
    )

    for name, part in parts.items():
        printed = str(d_tensor.get_sharding_spec(part).sharding_sequence)
        assert printed == f"[{', '.join(entries(getattr(layouts, name)))}]", name
    require_equal(
        results_of(output, parts) | {"gathered output": gathered},
        whole.expected(layouts, dist_env.rank) | {"gathered output": whole.module()(whole.input)},
    )


def spelled_layout(tensor: DTensor) -> str:
    """DTensor lists placements by mesh axis; this lists them by tensor dimension."""
    axes_by_dimension = (
        "".join(
            str(axis)
            for axis, placement in enumerate(tensor.placements)
            if placement.is_shard(dimension)
        )
        for dimension in range(tensor.ndim)
    )
    return "".join(f"S{axes}" if axes else "R" for axes in axes_by_dimension)


@on_torch_mesh
def test_dtensor(dist_env: DistEnv, layouts: LinearLayouts) -> None:
    mesh = torch_mesh(dist_env.device)
    whole = UnshardedLinear(INPUT_SHAPE, OUT_FEATURES, dist_env.device)
    parts = {
        name: distribute_tensor(tensor, mesh, torch_placements(getattr(layouts, name)))
        for name, tensor in operands(whole).items()
    }
    for part in parts.values():
        part.requires_grad_()

    try:
        inferred = linear(parts["input"], parts["weight"], parts["bias"])
    except RuntimeError as error:
        if "Attempted to flatten" not in f"{error} {error.__cause__}":
            raise
        pytest.skip("not in these releases: DTensor refuses a linear layer on a sharded sequence")
    assert isinstance(inferred, DTensor)
    # DTensor picks the layouts of results itself, and leaves sums pending until asked for one.
    placed = redistributed(inferred, layouts.output)
    output = placed.to_local()
    output.backward(part_of(whole.output_gradient, layouts.output, dist_env.rank))
    results = {"output": output}
    for name, part in parts.items():
        assert isinstance(part.grad, DTensor)
        results[f"{name} gradient"] = part.grad.redistribute(mesh, part.placements).to_local()

    for name, part in (parts | {"output": placed}).items():
        assert spelled_layout(part) == getattr(layouts, name), name
    require_equal(results, whole.expected(layouts, dist_env.rank))
    xfail_if_left_out(inferred, [layouts.output])
