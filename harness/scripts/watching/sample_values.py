"""Finds the tensors through which samples and noise enter a step, so that they can be handed over.

It is on only in the runs of a hand-over. In the command each such tensor is kept, and in the
baseline it is replaced. Both must know it by the same place:

- A DataLoader's batch, and a model's inputs: by their keys or their order.
- A random draw: by its operator, and how many came before it in this micro-batch. Recomputation
  restores the generator and draws again, so a draw in a backward pass is known by that state.
- Labels, masks and targets that never go through the model: by the line that uses them, between a
  forward pass and its backward pass. What the script computes from tensors that were replaced,
  such as a count of tokens, is left to it.
"""

import collections
import contextlib
import copy
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

from harness.events.records import HandedOver, Kept, KeptKind
from harness.events.samples import tensors_in
from harness.events.tensors import digest_of
from harness.scripts.watching.passes import OpenPass, Passes
from harness.scripts.watching.patching import guarded

# What these draw is a DataLoader's order, its augmentation, or initial weights.
_DRAW_NO_NOISE = ("torch.utils.data", "torch.nn.init")
# Their result is all that they draw. Other random operators, such as RReLU's, cannot be replaced.
_PLAIN_DRAWS = re.compile(
    "rand|normal|uniform|bernoulli|exponential|multinomial|poisson|binomial|geometric|cauchy"
    "|gamma|dirichlet"
)
# These make a tensor out of data. Any other function without a tensor input makes a constant.
_READ_DATA = {"tensor", "as_tensor", "asarray", "from_numpy", "frombuffer", "from_file"}


class Use(NamedTuple):
    kind: KeptKind
    number: int  # of the DataLoader's batch, or of the micro-batch in its step
    place: str
    meets_graph: bool = True  # and is not only used to compute another tensor of its kind


class Handler(Protocol):
    def use(self, use: Use, tensor: Tensor, is_replaced: bool) -> Tensor | None:
        """Returns what takes the tensor's place. `is_replaced` says that it needs nothing."""

    def computed(self, result: Tensor, inputs: list[Tensor]) -> None:
        """Between a forward and a backward pass, from tensors that need no gradient."""

    def cannot_replace(self, operator: str) -> None:
        """It has drawn random numbers."""

    def end_step(self) -> tuple[list[Kept], HandedOver | None]: ...


class SampleValues:
    def __init__(self, handler: Handler, passes: Passes, is_training: Callable[[], bool]) -> None:
        """`is_training` is false before there is an optimizer, and during its step."""
        self._handler, self._passes, self._is_training = handler, passes, is_training
        self._occurrences: collections.Counter[tuple[str, int, str]] = collections.Counter()
        self._draws: dict[tuple[str, str], Tensor] = {}  # by operator and the generator's state
        self._forward: OpenPass | None = None  # the latest
        self._is_in_a_call = self._is_in_a_pass = self._is_paused = False
        # Of the current micro-batch, all by a tensor's identity.
        self._replacements = WeakTensorKeyDictionary()
        self._replaced = WeakTensorKeyDictionary()  # and what has been computed from them alone
        self._from_the_model = WeakTensorKeyDictionary()

    def install(self) -> None:
        # A compiled graph would hide its tensors and its draws.
        if hasattr(torch.compiler, "set_stance"):
            torch.compiler.set_stance("force_eager")
        _Functions(self).__enter__()
        _Draws(self).__enter__()

    def _use(
        self, kind: KeptKind, number: int, where: str, tensor: Tensor, meets_graph: bool = True
    ) -> Tensor | None:
        occurrence = self._occurrences[kind, number, where]
        self._occurrences[kind, number, where] += 1
        use = Use(kind, number, f"{where}#{occurrence}", meets_graph)
        return self._handler.use(use, tensor, is_replaced=tensor in self._replaced)

    def end_step(self) -> tuple[list[Kept], HandedOver | None]:
        self._occurrences.clear()
        self._draws, self._forward = {}, None
        return self._handler.end_step()

    # Batches.

    @guarded
    def batch_yielded(self, number: int, batch: Any) -> Any:
        def replaced(name: str, tensor: Tensor) -> Tensor:
            given = self._use("batch", number, name, tensor) if _is_data(tensor) else None
            return tensor if given is None else given

        with self._paused():
            return _with_tensors(batch, replaced)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """Our own work on tensors is not the script's."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    # Calls of a model.

    def call_begins(self, inputs: Any, is_a_pass: bool) -> Any:
        """Returns the inputs that it is to have. A call without gradients is no pass."""
        is_in_the_window = self._is_before_backward
        self._is_in_a_call, self._is_in_a_pass = True, is_a_pass
        if not is_a_pass and not is_in_the_window:
            return inputs
        if not is_in_the_window or self._passes.micro_batch != self._micro_batch:
            self._replacements.clear()
            self._replaced.clear()
            self._from_the_model.clear()

        def replaced(name: str, tensor: Tensor) -> Tensor:
            return self._replacement(tensor, self._passes.micro_batch, name, meets_graph=True)

        with self._paused():
            return _with_tensors(inputs, replaced)

    def call_ended(self, forward: OpenPass | None, output: Any) -> None:
        for _, tensor in tensors_in(output):
            self._from_the_model[tensor] = True
        self._forward = forward or self._forward
        self._is_in_a_call = self._is_in_a_pass = False

    @property
    def _is_before_backward(self) -> bool:
        return self._forward is not None and not self._forward.is_used

    @property
    def _micro_batch(self) -> int:
        return self._forward.micro_batch if self._forward else -1

    def _replacement(self, tensor: Tensor, number: int, where: str, meets_graph: bool) -> Tensor:
        if not _is_data(tensor) or tensor in self._from_the_model:
            return tensor
        tensor = self._replacements.get(tensor, tensor)
        given = self._use("tensor", number, where, tensor, meets_graph)
        if given is None:
            return tensor
        self._replacements[tensor], self._replaced[given] = given, True
        return given

    # Between a forward pass and its backward pass.

    @property
    def watches_functions(self) -> bool:
        is_open = self._is_before_backward and not self._is_in_a_call and not self._is_paused
        return is_open and self._is_training()

    def run_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        with self._paused():
            (args, kwargs), meets_graph = self._replace_arguments(name, (args, kwargs))
        result = function(*args, **kwargs)
        with self._paused():
            changed = args[0] if name == "__setitem__" else result
            self._note_result(name, (args, kwargs), changed, meets_graph)
        return result

    @guarded
    def _replace_arguments(self, name: str, arguments: Any) -> tuple[Any, bool]:
        tensors = [tensor for _, tensor in tensors_in(arguments)]
        meets_graph = any(t.requires_grad or t in self._from_the_model for t in tensors)
        if not any(map(_is_data, tensors)):
            return arguments, meets_graph
        where, number = f"{_calling_line()} {name}", self._micro_batch
        arguments = _with_tensors(
            arguments, lambda _, tensor: self._replacement(tensor, number, where, meets_graph)
        )
        return arguments, meets_graph

    @guarded
    def _note_result(self, name: str, arguments: Any, result: Any, meets_graph: bool) -> None:
        inputs = [tensor for _, tensor in tensors_in(arguments) if _is_data(tensor)]
        is_replaced = all(tensor in self._replaced for tensor in inputs) and name not in _READ_DATA
        for _, tensor in tensors_in(result):
            if meets_graph and not any(tensor is given for given in inputs):
                self._from_the_model[tensor] = True
            elif _is_data(tensor):
                self._handler.computed(tensor, inputs)
                if is_replaced:
                    self._replaced[tensor] = True

    # Random draws.

    def run_draw(self, operator: Any, args: Any, kwargs: Any) -> Any:
        is_main_thread = threading.current_thread() is threading.main_thread()
        is_recomputed = torch._C._current_graph_task_id() != -1
        if not self._is_training() or not (is_main_thread or is_recomputed):
            return operator(*args, **kwargs)
        with self._paused(), torch._C.DisableTorchFunction():
            name, state = operator.overloadpacket.__name__, _state_of(kwargs.get("generator"))
            drawn = operator(*args, **kwargs)
            if not _PLAIN_DRAWS.search(name) or type(drawn) is not Tensor:
                if _state_of(kwargs.get("generator")) != state and self._is_in_a_pass:
                    self._handler.cannot_replace(name)
                return drawn
            if not drawn.numel() or drawn.is_meta:
                return drawn
            given = self._draws.get((name, state))
            if not is_recomputed:
                given = self._replace_draw(name, drawn)
                if given is not None:
                    self._draws[name, state] = given.clone()
            if given is None:
                return drawn
            if given.shape == drawn.shape:
                return drawn.copy_(given)
            return drawn if operator._schema.is_mutable else given

    @guarded
    def _replace_draw(self, where: str, drawn: Tensor) -> Tensor | None:
        if _is_called_from(_DRAW_NO_NOISE):
            return None
        if self._is_in_a_pass:
            return self._use("noise", self._passes.micro_batch, f"in {where}", drawn)
        if self._is_before_backward:
            return self._use("noise", self._micro_batch, f"after {where}", drawn)
        return self._use("early noise", self._passes.next_micro_batch, where, drawn)


class _Functions(TorchFunctionMode):
    def __init__(self, values: SampleValues) -> None:
        super().__init__()
        self._values = values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._values.watches_functions and func is not Tensor.backward:
            return self._values.run_function(func, args, kwargs or {})
        return func(*args, **kwargs or {})


class _Draws(TorchDispatchMode):
    supports_higher_order_operators = True  # such as FlexAttention, which have no tags

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, values: SampleValues) -> None:
        super().__init__()
        self._values = values

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            return self._values.run_draw(op, args, kwargs or {})
        return op(*args, **kwargs or {})


def _is_data(tensor: Tensor) -> bool:
    if tensor.requires_grad or tensor.layout != torch.strided or tensor.is_nested:
        return False
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__  # and no DTensor
    return is_plain and tensor.ndim > 0 and tensor.numel() > 0 and not tensor.is_meta


def _with_tensors(
    value: Any, replaced: Callable[[str, Tensor], Tensor], name: str = "", depth: int = 4
) -> Any:
    """Replaces what `tensors_in` finds. A container is copied only if something in it changes."""
    if isinstance(value, Tensor):
        return replaced(name, value)
    if depth and isinstance(value, list | tuple):
        items = [_with_tensors(item, replaced, name, depth - 1) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if depth and (isinstance(value, MutableMapping) or hasattr(value, "__dataclass_fields__")):
        result = value
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for key, item in list(fields.items()):
            new = _with_tensors(item, replaced, str(key), depth - 1)
            if new is not item:
                result = copy.copy(value) if result is value else result
                (result if isinstance(result, MutableMapping) else vars(result))[key] = new
        return result
    return value


def _state_of(generator: torch.Generator | None) -> str:
    if generator is not None:
        return digest_of(generator.get_state())
    on_device = digest_of(torch.cuda.get_rng_state()) if torch.cuda.is_initialized() else ""
    return digest_of(torch.get_rng_state()) + on_device


def _calling_line() -> str:
    """The innermost that is neither torch's nor ours."""
    frame = sys._getframe()
    while frame.f_back and _module_of(frame).partition(".")[0] in ("torch", "harness"):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _is_called_from(modules: tuple[str, ...]) -> bool:
    frame: Any = sys._getframe()
    while frame and not _module_of(frame).startswith(modules):
        frame = frame.f_back
    return frame is not None


def _module_of(frame: Any) -> str:
    return str(frame.f_globals.get("__name__", ""))
