"""Finds which indices a DataLoader drew for which pass. In a baseline it can draw the command's."""

import array
import collections
import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch.utils.data
from torch import Tensor
from torch.utils.data.dataloader import _BaseDataLoaderIter

from harness.emulated import races
from harness.engines.layouts import is_instance
from harness.events.records import Batch
from harness.events.samples import data_in, main_input
from harness.events.tensors import digest_of
from harness.scripts.watching import environment
from harness.scripts.watching.patching import around

MOST_WAITING = 1024
# A subclass may do anything, so only these very classes count.
_GIVE_EACH_SAMPLE_ONCE = (
    torch.utils.data.SequentialSampler,
    torch.utils.data.RandomSampler,
    torch.utils.data.SubsetRandomSampler,
    torch.utils.data.DistributedSampler,
)


class _Epoch(NamedTuple):
    """One pass of an iterator over its data. Workers fetch ahead, so indices wait for batches."""

    number: int
    drawn: collections.deque[tuple[int, Any]]  # the number of each batch, and its indices


class _Waiting(NamedTuple):
    batch: Batch
    digests: set[str]  # of the batch's tensors


class Loaders:
    def __init__(self) -> None:
        # By rank and by the number of a batch, the indices that take the place of its own.
        self.replacements: Mapping[int, Mapping[int, list[int]]] = {}
        # It gets each batch with its number, and may keep it or return another.
        self.hand_over: Callable[[int, Any], Any] = lambda number, data: data
        self._batch_numbers, self._epoch_numbers = itertools.count(), itertools.count()
        # Trainers read ahead too, so a batch waits for its pass.
        self._waiting: collections.deque[_Waiting] = collections.deque(maxlen=MOST_WAITING)
        self._latest_epoch = -1
        self._yielded: collections.deque[Batch] = collections.deque(maxlen=MOST_WAITING)

    def install(self) -> None:
        @around(_BaseDataLoaderIter, "_reset")
        def reset(original: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
            vars(iterator).pop("_shardcheck", None)
            original(iterator, *args, **kwargs)

        @around(_BaseDataLoaderIter, "_next_index")
        def next_index(original: Callable[..., Any], iterator: Any) -> Any:
            indices, number = original(iterator), next(self._batch_numbers)
            indices = self.replacements.get(environment.rank(), {}).get(number, indices)
            self._epoch_of(iterator).drawn.append((number, indices))
            return indices

        @around(_BaseDataLoaderIter, "__next__")
        def next_batch(original: Callable[..., Any], iterator: Any) -> Any:
            return self._note_batch(iterator, original(iterator))

    def _epoch_of(self, iterator: Any) -> _Epoch:
        if "_shardcheck" not in vars(iterator):
            iterator._shardcheck = _Epoch(next(self._epoch_numbers), collections.deque())
        return iterator._shardcheck

    def _note_batch(self, iterator: Any, data: Any) -> Any:
        """Returns the batch that the script is to get."""
        epoch = self._epoch_of(iterator)
        self._latest_epoch = epoch.number
        if not epoch.drawn:
            return data
        number, indices = epoch.drawn.popleft()
        data = self.hand_over(number, data)
        with races.unwatched():
            tensors = data_in(data)
            digests = [digest_of(tensor) for _, tensor in tensors]
        sampler = _innermost_sampler(iterator)
        batch = Batch(
            number=number,
            indices=_as_integers(indices),
            epoch=epoch.number,
            shape=tuple(main_input(tensors).shape) if tensors else (),
            digest="".join(digests),
            ends_epoch=_has_ended(iterator),
            never_repeats=_never_repeats(sampler),
            sampler_epoch=_epoch_set_in(sampler),
        )
        self._waiting.append(_Waiting(batch, set(digests)))
        self._yielded.append(batch)
        return data

    def take_yielded(self) -> list[Batch]:
        """The batches since the last call, whether or not a pass has read them."""
        batches = list(self._yielded)
        self._yielded.clear()
        return batches

    def take(self, samples: Tensor) -> Batch | None:
        """The batch with these samples. If the script has changed them, the next in line."""
        digest = digest_of(samples)
        of_latest_epoch = [w for w in self._waiting if w.batch.epoch == self._latest_epoch]
        same = [w for w in (*of_latest_epoch, *self._waiting) if digest in w.digests]
        if not (candidates := same or of_latest_epoch):
            return None
        batch = candidates[0].batch
        still_waiting = [
            waiting
            for waiting in self._waiting
            if waiting.batch.epoch != batch.epoch or waiting.batch.number > batch.number
        ]
        self._waiting = collections.deque(still_waiting, MOST_WAITING)
        return batch


def _as_integers(indices: Any) -> list[int] | None:
    """None for keys that are no integers, or are too large for an event."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return array.array("q", map(int, indices)).tolist() if isinstance(indices, list) else None
    return None


def _has_ended(iterator: Any) -> bool:
    with contextlib.suppress(TypeError):  # it has no length
        return bool(iterator._num_yielded >= len(iterator))
    return False


def _innermost_sampler(iterator: Any) -> Any:
    sampler = iterator._index_sampler
    while True:
        inner = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
        if inner is None:
            return sampler
        sampler = inner


def _epoch_set_in(sampler: Any) -> int | None:
    epoch = getattr(sampler, "epoch", None)
    return epoch if hasattr(sampler, "set_epoch") and type(epoch) is int else None


def _never_repeats(sampler: Any) -> bool:
    is_accelerates = is_instance(sampler, "accelerate.data_loader", "SeedableRandomSampler")
    is_known = type(sampler) in _GIVE_EACH_SAMPLE_ONCE or is_accelerates
    return is_known and not getattr(sampler, "replacement", False)
