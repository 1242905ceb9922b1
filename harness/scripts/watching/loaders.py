"""Which indices a data loader drew for which pass. In a baseline, it can draw the command's."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data.dataloader import _BaseDataLoaderIter

from harness.emulated import races
from harness.engines.layouts import is_instance
from harness.scripts.blobs import digest_of
from harness.scripts.records import Draw
from harness.scripts.watching.inputs import data_in
from harness.scripts.watching.patching import around

MOST_WAITING = 1024
_ONCE_EACH = ("SequentialSampler", "RandomSampler", "SubsetRandomSampler", "DistributedSampler")


class _Waiting(NamedTuple):
    draw: Draw
    digests: set[str]  # of the batch's tensors


class Loaders:
    def __init__(self, replacements: Callable[[], Mapping[int, Any]]) -> None:
        self._replacements = replacements
        self._numbers, self._epochs = itertools.count(), itertools.count()
        # Loaders read ahead, so a batch waits for its pass.
        self._waiting: collections.deque[_Waiting] = collections.deque(maxlen=MOST_WAITING)
        self._latest_epoch = -1

    def install(self) -> None:
        @around(_BaseDataLoaderIter, "_reset")
        def reset(original: Callable[..., None], iterator: Any, *a: Any, **k: Any) -> None:
            vars(iterator).pop("_shardcheck", None)
            original(iterator, *a, **k)

        @around(_BaseDataLoaderIter, "_next_index")
        def next_index(original: Callable[..., Any], iterator: Any) -> Any:
            indices, number = original(iterator), next(self._numbers)
            indices = self._replacements().get(number, indices)
            self._drawn_by(iterator)[1].append((number, indices))
            return indices

        @around(_BaseDataLoaderIter, "__next__")
        def next_batch(original: Callable[..., Any], iterator: Any) -> Any:
            batch = original(iterator)
            self._latest_epoch, drawn = self._drawn_by(iterator)
            if drawn:
                number, indices = drawn.popleft()
                sampler = _innermost_sampler(iterator)
                draw = Draw(
                    number=number,
                    indices=_plain(indices),
                    epoch=self._latest_epoch,
                    ends_epoch=_has_ended(iterator),
                    never_repeats=_never_repeats(sampler),
                    sampler_epoch=_epoch_of(sampler),
                )
                with races.unwatched():
                    digests = {digest_of(tensor) for _, tensor in data_in(batch)}
                self._waiting.append(_Waiting(draw, digests))
            return batch

    def _drawn_by(self, iterator: Any) -> tuple[int, collections.deque[tuple[int, Any]]]:
        if "_shardcheck" not in vars(iterator):
            iterator._shardcheck = next(self._epochs), collections.deque()
        return iterator._shardcheck

    def take(self, samples: Tensor) -> Draw | None:
        """The batch with these samples. If the script has changed them, the next in line."""
        digest = digest_of(samples)
        latest = [each for each in self._waiting if each.draw.epoch == self._latest_epoch]
        same = (each for each in (*latest, *self._waiting) if digest in each.digests)
        found = next(itertools.chain(same, latest), None)
        if found is None:
            return None
        draw = found.draw
        later = [w for w in self._waiting if w.draw.epoch != draw.epoch or w.draw[0] > draw.number]
        self._waiting = collections.deque(later, MOST_WAITING)
        return draw


def _plain(indices: Any) -> list[int] | None:
    with contextlib.suppress(TypeError, ValueError):
        return [int(index) for index in indices] if isinstance(indices, list) else None
    return None


def _has_ended(iterator: Any) -> bool:
    with contextlib.suppress(TypeError):  # it has no length
        return iterator._num_yielded >= len(iterator)
    return False


def _innermost_sampler(iterator: Any) -> Any:
    sampler = iterator._index_sampler
    while (
        inner := getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    ) is not None:
        sampler = inner
    return sampler


def _epoch_of(sampler: Any) -> int | None:
    epoch = getattr(sampler, "epoch", None)
    return epoch if hasattr(sampler, "set_epoch") and type(epoch) is int else None


def _never_repeats(sampler: Any) -> bool:
    is_known = type(sampler).__name__ in _ONCE_EACH or is_instance(
        sampler, "accelerate.data_loader", "SeedableRandomSampler"
    )
    return is_known and not getattr(sampler, "replacement", False)
