"""Runs a Triton kernel's Python so that it means what it means to Triton's compiler.

The interpreter runs a kernel as plain Python, on tensors that hold NumPy arrays. But Python's
`and`, `or`, `not`, `min` and `max` do not work element by element, and its numbers have no width:
`mask_a and mask_b` would silently be `mask_b`. So those are replaced here, and a number that is not
a `constexpr` becomes a tensor of the type that the compiler gives it.
"""

import ast
import builtins
import contextlib
import dataclasses
import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from harness.emulated.triton_kernels.accesses import Accesses


def _and(*operands: Callable[[], Any]) -> Any:
    return _logical(operands, "logical_and", ends_at=False)


def _or(*operands: Callable[[], Any]) -> Any:
    return _logical(operands, "logical_or", ends_at=True)


def _logical(operands: Sequence[Callable[[], Any]], method: str, ends_at: bool) -> Any:
    """Only a constant ends the evaluation early."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) == ends_at:
            return value
    return functools.reduce(getattr(tl.tensor, method), tensors) if tensors else value


def _not(value: Any) -> Any:
    return value.__not__() if isinstance(value, tl.tensor) else not value


def _extreme(of_constants: Callable[..., Any], of_tensors: str, *values: Any) -> Any:
    if any(isinstance(value, tl.tensor) for value in values):
        return functools.reduce(getattr(tl, of_tensors), values)
    return of_constants(*values)


def _range(arg1: Any, arg2: Any = None, step: Any = None, **hints: Any) -> Iterator[Any]:
    """The names are those of `tl.range`."""
    semantic = interpreter.interpreter_semantic
    start, end = (0, arg1) if arg2 is None else (arg1, arg2)
    bounds = [semantic.to_tensor(bound) for bound in (start, end, 1 if step is None else step)]
    dtype = functools.reduce(semantic.integer_promote_impl, [bound.dtype for bound in bounds])
    return (_scalar(index, dtype) for index in range(*bounds))


def _scalar(value: Any, dtype: Any) -> Any:
    data = np.array([value]).astype(interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


_BUILTINS = vars(builtins) | {
    "min": functools.partial(_extreme, min, "minimum"),
    "max": functools.partial(_extreme, max, "maximum"),
    "range": _range,
    "triton_and": _and,
    "triton_or": _or,
    "triton_not": _not,
}


class _LogicalOperators(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        no_arguments = ast.arguments(
            posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[]
        )
        operands: list[ast.expr] = [ast.Lambda(no_arguments, value) for value in node.values]
        name = "triton_and" if isinstance(node.op, ast.And) else "triton_or"
        return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), operands, []), node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Not):
            return node
        call = ast.Call(ast.Name("triton_not", ast.Load()), [node.operand], [])
        return ast.copy_location(call, node)


def _interpreted_version(value: Any) -> Any:
    """Of a function that a kernel's module imported by name, before it was replaced."""
    if isinstance(value, types.FunctionType) and str(value.__module__).startswith(tl.__name__):
        return getattr(sys.modules[value.__module__], value.__name__, value)
    return value


def _rewrite(kernel: Any) -> Callable[..., Any]:
    tree = interpreter.ASTTransformer().visit(_LogicalOperators().visit(kernel.parse()))
    lines = [line.lstrip() for line in kernel.raw_src]
    decorators = next(number for number, line in enumerate(lines) if line.startswith("def "))
    ast.fix_missing_locations(tree)
    ast.increment_lineno(tree, kernel.starting_line_number + decorators - 1)
    module = compile(tree, kernel.fn.__code__.co_filename, "exec")
    code = [part for part in module.co_consts if isinstance(part, types.CodeType)][-1]

    scope = vars(interpreter) | {"__builtins__": _BUILTINS}
    for name, value in kernel.get_capture_scope().items():
        if name != "__builtins__":
            scope[name] = _interpreted_version(value)
    function = types.FunctionType(code, scope, argdefs=kernel.fn.__defaults__)
    function.__kwdefaults__ = kernel.fn.__kwdefaults__
    return function


def _call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    if "interpreted" not in vars(kernel):
        kernel.interpreted = _rewrite(kernel)
    return kernel.interpreted(*args, **kwargs)


def _as_method(kernel: Any, tensor: Any, owner: Any = None) -> Any:
    return kernel if tensor is None else functools.partial(kernel, tensor)


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    """Triton's modules must be restored afterwards, since its compiler uses the same ones."""
    builder = interpreter.interpreter_builder
    uses_both = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    patches = interpreter._patch_lang(uses_both)
    try:
        patches.set_attr(JITFunction, "__call__", _call)
        patches.set_attr(JITFunction, "__get__", _as_method)
        patches.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
        patches.set_attr(tl, "range", _range)
        interpreter._patch_builtin(cuda_libdevice, builder, patches)
        for name in vars(libdevice).keys() & vars(cuda_libdevice).keys():
            if not name.startswith("_"):
                patches.set_attr(libdevice, name, getattr(cuda_libdevice, name))
        with np.errstate(all="ignore"):
            yield
    finally:
        patches.restore()


def _argument(value: Any, type_name: Any) -> Any:
    if type_name == "constexpr":
        return value
    if isinstance(type_name, tuple):
        items = list(map(_argument, value, type_name))
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, int | float):
        return _scalar(value, tl.str_to_ty(type_name, None))
    return interpreter._implicit_cvt(value)


def run(
    source: Any, grid: Sequence[int], values: Sequence[Any], accesses: Accesses, options: Any
) -> None:
    """Runs the grid's programs one after another. The options are the compiler's."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(
        builder.options,
        debug=options.debug,  # which turns `tl.device_assert` on
        sanitize_overflow=options.debug and options.sanitize_overflow,
        allowed_dot_input_precisions=options.allowed_dot_input_precisions,
    )
    builder.accesses = accesses
    builder.set_grid_dim(*grid)
    try:
        with _interpreting():
            arguments = {
                name: _argument(value, type_name)
                for (name, type_name), value in zip(source.signature.items(), values, strict=True)
            }
            for z, y, x in itertools.product(*map(range, reversed(grid))):
                builder.set_grid_idx(x, y, z)
                source.fn(**arguments)
    finally:
        builder.accesses = None
