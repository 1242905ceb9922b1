"""Keeps the values of the command's samples and noise, in a further run that is made for that."""

from dataclasses import dataclass, field

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from harness.engines.layouts import Unreadable
from harness.events.records import HandedOver, Kept
from harness.events.tensors import Keep, TensorStore
from harness.judge.slices import plain
from harness.scripts.watching.sample_values import Use

GIB = 2**30
MOST_BYTES = 4 * GIB  # that one rank keeps, over all steps
LARGEST_TENSOR = GIB // 4  # a larger one is taken for a data set


@dataclass(eq=False)
class _History:
    """Of a tensor that has not met the graph. It may be the next batch, which is fetched early."""

    uses: list[tuple[Use, Tensor]] = field(default_factory=list)  # each with its values then
    inputs: list["_History"] = field(default_factory=list)
    has_met_graph: bool = False


class Keeping:
    def __init__(self, store: TensorStore) -> None:
        self._store = store
        self._kept: list[Kept] = []
        self._sizes: dict[str, int] = {}  # by digest
        self._histories = WeakTensorKeyDictionary()

    def use(self, use: Use, tensor: Tensor, is_replaced: bool) -> None:
        if tensor.nbytes > LARGEST_TENSOR:
            return
        if use.kind != "tensor":
            self._keep(use, tensor)
            return
        history = self._history_of(tensor)
        history.uses.append((use, plain(tensor).to("cpu", copy=True)))
        if use.meets_graph or history.has_met_graph:
            self._keep_all_of(history)

    def computed(self, result: Tensor, inputs: list[Tensor]) -> None:
        self._history_of(result).inputs.extend(map(self._history_of, inputs))

    def cannot_replace(self, operator: str) -> None:
        pass

    def _history_of(self, tensor: Tensor) -> _History:
        return self._histories.setdefault(tensor, _History())

    def _keep_all_of(self, history: _History) -> None:
        waiting = [history]
        while waiting:
            history = waiting.pop()
            for use, values in history.uses:
                self._keep(use, values)
            waiting += history.inputs
            history.uses, history.inputs, history.has_met_graph = [], [], True

    def _keep(self, use: Use, values: Tensor) -> None:
        part = self._store.add(values, Keep.VALUES)
        self._kept.append(Kept(use.kind, use.number, use.place, part, use.meets_graph))
        self._sizes[part.digest] = values.nbytes
        if sum(self._sizes.values()) > MOST_BYTES:
            raise Unreadable(f"they take over {MOST_BYTES // GIB} GiB on a rank: lower --steps")

    def end_step(self) -> tuple[list[Kept], HandedOver | None]:
        kept, self._kept = self._kept, []
        self._histories.clear()
        return kept, None
