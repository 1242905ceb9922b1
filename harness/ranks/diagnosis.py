"""Makes one exception out of what several ranks reported: the first cause first, repeats folded."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence

from harness.masking import masked
from harness.ranks import errors
from harness.ranks.faults import readable_stacks
from harness.ranks.wire import Fault, Reply, Report

#: Ways to leave a test early that are not failures, and so give way to any that is.
OUTCOMES = ("skip", "xfail", "devices")
_NO_STACK = "no stack: the process did not answer the request for one"
_ERROR_TYPES = {
    "died": errors.RankDied,
    "misbehaved": errors.RankMisbehaved,
    "preload": errors.PreloadFailed,
    "unpicklable": errors.CannotPickle,
}


def failure(ranks: Sequence[Report]) -> BaseException:
    faulty = sorted(((rank, rank.fault) for rank in ranks if rank.fault), key=lambda f: f[1].time)
    causes = [(rank, fault) for rank, fault in faulty if not fault.echo] or faulty
    failures = [(rank, fault) for rank, fault in causes if fault.kind not in OUTCOMES]
    if not failures:
        return _outcome(causes[0][1])

    folded = _fold((rank.rank, fault.text) for rank, fault in failures)
    paragraphs = [f"{who} {what}" for who, what in folded]
    if echoes := [rank.rank for rank, fault in faulty if (rank, fault) not in causes]:
        paragraphs.append(f"{_name(echoes)} then lost the connection to a peer")
    if stopped := [rank.rank for rank in ranks if rank.busy]:
        paragraphs.append(f"{_name(stopped)} had not finished, and had to be stopped")
    message = masked("\n\n".join(paragraphs))

    first_rank, first_fault = failures[0]
    if first_fault.kind == "raised":
        from torch.multiprocessing import ProcessRaisedException

        error: Exception = ProcessRaisedException(message, first_rank.rank, first_rank.pid)
    else:
        error = _ERROR_TYPES[first_fault.kind](message)
    vars(error)["rank_faults"] = [fault for _, fault in failures]
    return error


def rank_faults(error: BaseException) -> list[Fault]:
    """The separate causes that ``failure`` put into ``error``; none for any other exception."""
    return getattr(error, "rank_faults", [])


def hang(ranks: Sequence[Report], phase: str, timeout: float) -> errors.RanksTimedOut:
    hung = [rank for rank in ranks if rank.busy]
    paragraphs = [f"{_name(rank.rank for rank in hung)} did not finish {phase} in {timeout:g} s"]
    stacks = _fold((rank.rank, readable_stacks(rank.dump) or _NO_STACK) for rank in hung)
    paragraphs += [f"{who}:\n{stack}" for who, stack in stacks]
    if finished := [rank.rank for rank in ranks if not rank.busy]:
        paragraphs.append(f"{_name(finished)} had finished")
    lasts = _fold((rank.rank, rank.record.last_collective) for rank in ranks)
    if collectives := [f"{who}: {what}" for who, what in lasts if what]:
        paragraphs.append("\n".join(collectives))
    for who, folder in _fold((rank.rank, rank.record.folder) for rank in ranks):
        if folder:
            paragraphs.append(f"the flight recorder of {who} is saved in {folder}")
    return errors.RanksTimedOut("\n\n".join(paragraphs))


def out_of_step(replies: Sequence[Reply]) -> errors.RankMisbehaved:
    counts = _fold((rank, str(reply.operations)) for rank, reply in enumerate(replies))
    issued = ", ".join(f"{who} issued {count}" for who, count in counts)
    return errors.RankMisbehaved(f"mismatched collectives: {issued}, and then they could not meet")


def _outcome(fault: Fault) -> BaseException:
    if fault.kind == "devices":
        return errors.NotEnoughDevices(fault.text)
    if pytest := sys.modules.get("pytest"):
        return getattr(pytest, fault.kind).Exception(fault.text)
    from unittest import SkipTest

    return SkipTest(fault.text)


def _fold(texts: Iterable[tuple[int, str]]) -> list[tuple[str, str]]:
    ranks_by_text = defaultdict(list)
    for rank, text in texts:
        ranks_by_text[text].append(rank)
    return [(_name(ranks), text) for text, ranks in ranks_by_text.items()]


def _name(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    return ("rank " if len(numbers) == 1 else "ranks ") + ", ".join(map(str, numbers))
