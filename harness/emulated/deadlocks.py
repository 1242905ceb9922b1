"""Works out, from what each waiting rank says of itself, which calls can never finish.

A call finishes once it has started on all of its ranks, and it starts once the calls before it on
its stream have finished. A host that is not waiting may yet issue anything, so only waiting ranks
count against a call. What they say may be out of date, and that is safe: the first of the stuck
calls to finish would need another of them to have finished before it.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple

CALLS_SHOWN = 4


class Meeting(NamedTuple):
    """The call of this number on this channel, which is the same for all of its ranks."""

    channel: str
    number: int
    ranks: tuple[int, ...]


class Pending(NamedTuple):
    task: int
    after: list[int]  # the tasks that it waits for
    meeting: Meeting | None  # a kernel has none
    call: str


class Waiting(NamedTuple):
    """What a rank says while its host waits."""

    pending: list[Pending]
    issued: dict[str, int]  # by channel, how many calls
    awaited: list[int]
    can_run_ahead: bool  # on a GPU, this host would not be waiting
    place: str

    def to_json(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_json(cls, text: bytes) -> "Waiting":
        pending, *others = json.loads(text)
        tasks = [
            Pending(task, after, met and Meeting(met[0], met[1], tuple(met[2])), call)
            for task, after, met, call in pending
        ]
        return cls(tasks, *others)


def stuck_tasks(ranks: Mapping[int, Waiting], hosts_run_ahead: bool) -> dict[int, set[int]]:
    """By rank. It starts from all unfinished tasks, and strikes out those that can finish."""
    stuck = {rank: {pending.task for pending in own.pending} for rank, own in ranks.items()}
    parts = {(rank, p.meeting): p for rank, own in ranks.items() for p in own.pending}

    def can_start(rank: int, meeting: Meeting) -> bool:
        if rank not in ranks:
            return True
        if part := parts.get((rank, meeting)):
            return stuck[rank].isdisjoint(part.after)
        own = ranks[rank]
        has_finished_it = own.issued.get(meeting.channel, 0) > meeting.number
        is_free = (hosts_run_ahead and own.can_run_ahead) or stuck[rank].isdisjoint(own.awaited)
        return has_finished_it or is_free

    has_changed = True
    while has_changed:
        has_changed = False
        for rank, own in ranks.items():
            for task, after, meeting, _ in own.pending:
                if task not in stuck[rank] or not stuck[rank].isdisjoint(after):
                    continue
                if meeting is None or all(can_start(peer, meeting) for peer in meeting.ranks):
                    stuck[rank].remove(task)
                    has_changed = True
    return stuck


def diagnosis(rank: int, ranks: Mapping[int, Waiting]) -> str | None:
    """The error, if NCCL would never finish what this rank waits for."""
    stuck = stuck_tasks(ranks, hosts_run_ahead=True)
    if stuck[rank].isdisjoint(ranks[rank].awaited):
        return None
    lines = ["deadlock: NCCL would never finish these calls"]
    for peer, own in sorted(ranks.items()):
        calls = [p for p in own.pending if p.task in stuck[peer] and p.meeting]
        for pending in calls[:CALLS_SHOWN]:
            state = "is in" if stuck[peer].isdisjoint(pending.after) else "has queued behind that"
            lines.append(f"  rank {peer} {state} {pending.call}")
        if calls and not own.can_run_ahead:
            lines.append(f"  rank {peer} issues no more, as its CPU waits at {own.place}")
    lines.append(
        "Make the calls in the same order on all ranks. "
        "Ranks that send to each other need batch_isend_irecv, or one of them must receive first."
    )
    return "\n".join(lines)


def should_run_ahead(rank: int, ranks: Mapping[int, Waiting]) -> bool:
    """Whether only that can end this rank's wait. The ranks that have issued least go first, so
    that all of them are in their last call when a deadlock becomes certain."""
    stuck = stuck_tasks(ranks, hosts_run_ahead=False)
    issued = {
        peer: sum(pending.meeting is not None for pending in own.pending)
        for peer, own in ranks.items()
        if own.can_run_ahead and not stuck[peer].isdisjoint(own.awaited)
    }
    return rank in issued and issued[rank] == min(issued.values())
