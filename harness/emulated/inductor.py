"""Runs what torch.compile would hand to Inductor, which cannot generate code for these devices.

Dynamo and AOTAutograd run as they do on a GPU. They decide where graphs break, when hooks run and
gradients arrive, which collectives are traced, and what the backward pass recomputes. Only the last
step is left out: their graphs of ATen operators run as they are, as with the `aot_eager` backend.
So Inductor's own passes, such as its fusions and its reordering of collectives, do not run.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes, is_in_torch_dispatch_mode

from harness.emulated import flex_attention, stand_ins
from harness.emulated.refusals import cannot_run
from harness.startup.imports import import_after


def _compile_fx(graph: Any, example_inputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """Every way to Inductor ends here: its default backend, any mode, and direct calls."""
    from torch._dynamo.backends.debugging import aot_eager
    from torch._inductor import compile_fx, config
    from torch._inductor.virtualized import V

    if V.aot_compilation:
        raise cannot_run("AOTInductor", "Use torch.compile, or run this on a real GPU")
    stand_ins.note("torch.compile's Inductor, by aot_eager")
    with config.patch(kwargs.get("config_patches") or {}):
        if config.triton.cudagraphs:
            _note_no_cuda_graphs()
        compiler = partial(_compile_graph, is_one_operator=config.wrap_inductor_compiled_regions)
    backend = partial(aot_eager, fw_compiler=compiler, bw_compiler=compiler)
    if not compile_fx.graph_returns_tuple(graph):
        return compile_fx.make_graph_return_tuple(graph, example_inputs, backend)
    return backend(graph, list(example_inputs))


def _compile_graph(graph: Any, example_inputs: Any, is_one_operator: bool) -> Any:
    """A dispatch mode, such as that of selective recomputation, cannot see into generated code.

    With `is_one_operator` it sees the whole graph as one operator, whose results it may keep.
    """
    from torch._dynamo.backends.debugging import boxed_nop
    from torch._higher_order_ops import wrap

    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in list(module.graph.nodes):
                flex_attention.replace(node)
                _take_numbers_from_the_cpu(node)
                _fill_by_mask(node)
            module.recompile()
    run_operators = boxed_nop(graph, example_inputs)

    def run_unseen(inputs: list[Any]) -> Any:
        with _disable_current_modes():
            return run_operators(inputs)

    operator: Any = run_unseen
    if hasattr(wrap, "InductorCompiledCallable"):  # an older torch takes the function itself
        operator = wrap.InductorCompiledCallable(run_unseen)

    def run(inputs: list[Any]) -> Any:
        if not is_in_torch_dispatch_mode(include_infra_modes=False):
            return run_operators(inputs)
        if is_one_operator:
            return wrap.inductor_compiled_code(operator, inputs)
        return run_unseen(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _value(node: Any) -> Any:
    """The fake tensor that the node gave when it was traced."""
    value = node.meta.get("val") if isinstance(node, torch.fx.Node) else None
    return value if isinstance(value, torch.Tensor) else None


def _on_device(number: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.full((), number.item(), dtype=number.dtype, device=device)


def _take_numbers_from_the_cpu(node: torch.fx.Node) -> None:
    """A generated kernel gets a CPU tensor without dimensions as a number.

    Some of torch's own kernels refuse one, and others wait for a copy of it.
    """
    is_generated = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_generated |= node.target is torch.ops.aten.index_put.default
    if node.target is torch.ops.aten._to_copy.default:  # a constant is made on the device
        is_generated = node.all_input_nodes[0].target is torch.ops.aten.lift_fresh_copy.default
    if not is_generated or _value(node) is None or not _value(node).is_cuda:
        return
    for argument in node.all_input_nodes:
        value = _value(argument)
        if value is not None and value.is_cpu and value.dim() == 0:
            with node.graph.inserting_before(node):
                number = node.graph.call_function(_on_device, (argument, _value(node).device))
            number.meta["val"] = value
            node.replace_input_with(argument, number)


def _filled(tensor: torch.Tensor, masks: Any, number: torch.Tensor, adds: bool = False) -> Any:
    mask = masks[0].view(*masks[0].shape, *[1] * (tensor.dim() - masks[0].dim()))
    filled = torch.where(mask, tensor + number if adds else number, tensor)
    return torch.empty_like(tensor).copy_(filled)  # for the strides that the graph expects


def _fill_by_mask(node: torch.fx.Node) -> None:
    """`tensor[mask] = number` becomes a `where`. torch's own kernel waits for the mask's count."""
    if node.target is not torch.ops.aten.index_put.default:
        return
    indices: Any = node.args[1]
    mask, number = _value(indices[0]), _value(node.args[2])
    if len(indices) > 1 or mask is None or number is None:
        return
    if mask.dtype == torch.bool and mask.is_cuda and number.dim() == 0:
        node.target = _filled


def _note_no_cuda_graphs() -> None:
    stand_ins.note("torch.compile's CUDA graphs, by ordinary launches")


def _without_cuda_graph(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _note_no_cuda_graphs()
    return lambda inputs: function(inputs)


def replace_compiler(compile_fx: Any) -> None:
    compile_fx.compile_fx = _compile_fx


def start_no_workers(async_compile: Any) -> None:
    """Where Triton is installed, Inductor would start a process for each core, to sit idle."""
    async_compile.maybe_warm_pool = lambda: None


def replace_cuda_graphs(cudagraph_trees: Any) -> None:
    """For the `cudagraphs` backend, which captures without Inductor."""
    cudagraph_trees.cudagraphify_impl = _without_cuda_graph


def install() -> None:
    # `torch.compiler.cudagraph_mark_step_begin` and `reset` import these from a CUDA build.
    bindings = vars(torch._C)
    bindings.setdefault("_cuda_CUDAAllocator_AllocatorState", type("AllocatorState", (), {}))
    bindings["_set_cached_tensors_enabled"] = lambda enabled: None
    import_after("torch._inductor.compile_fx", __name__, "replace_compiler")
    import_after("torch._inductor.async_compile", __name__, "start_no_workers")
    import_after("torch._inductor.cudagraph_trees", __name__, "replace_cuda_graphs")
