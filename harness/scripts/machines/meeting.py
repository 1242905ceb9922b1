"""How the agents of one job find each other, and end with the same outcome.

Each keeps a `Card` beating in a folder that is named after the job. When as many live cards are
there as the job has nodes, the one with the lowest node rank names them as its team. The others
follow it: they run their own lines in the runs that it orders. Before the leader gives out its
outcome, it asks whether all are still there. So no node agrees unless all have lived to the end.
"""

import contextlib
import enum
import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from harness.events import log
from harness.judge.verdict import CannotJudge
from harness.sandbox import joining
from harness.scripts.comparison import Comparison
from harness.scripts.folder import RunFolder, write_whole
from harness.scripts.machines import lines, pulse
from harness.scripts.machines.parts import take_part
from harness.scripts.machines.pulse import POLL_SECONDS, Listener, Pulse, names_in
from harness.scripts.progress import Progress

MEETING_SECONDS = 60.0
LIVE_SECONDS = 10  # a card that has not changed for longer is not counted at the meeting
FAREWELL_SECONDS = 10
STALE_SECONDS = 3600  # by the clocks, which need only be roughly right for this
TEAM, LINE = "team", "line"  # files in the leader's scratch folder, and in a run's


class Stage(enum.IntEnum):
    MEETING = 0
    WORKING = 1
    CLOSING = 2  # the leader has an outcome, and a follower says that it is still there
    DECIDED = 3
    GONE = 4


class Card(Struct, frozen=True, kw_only=True):
    host: str
    node_rank: int | None
    home: str  # its scratch folder
    settings: dict[str, str]  # that all must have alike
    command: str
    baseline: str | None
    stage: Stage = Stage.MEETING
    followers: tuple[str, ...] = ()  # of a leader
    leader: str = ""  # of a follower
    problem: str = ""  # why it has gone without a verdict

    @property
    def who(self) -> str:
        return self.host if self.node_rank is None else f"node {self.node_rank} ({self.host})"


class Line(Struct, frozen=True):
    """What the leader runs in one run, and the followers are to run in their own words."""

    text: str
    is_baseline: bool
    variables: dict[str, str]  # besides each node's own


def followers_in(home: Path) -> list[str]:
    """For the supervisor with this scratch folder."""
    return (home / TEAM).read_text().split() if (home / TEAM).exists() else []


class Agent:
    """A context manager: it meets the others as it is entered. Raises `CannotJudge` if it can't."""

    def __init__(self, comparison: Comparison, agents: int, home: Path) -> None:
        self._agents, self._home = agents, home
        self._patience = min(MEETING_SECONDS, comparison.timeout)
        job = lines.job_of(comparison.command, os.environ)
        self._place = home.parent / f"shardcheck-job-{os.getuid()}-{job}"
        self._name = joining.NODE_PREFIX + secrets.token_hex(8)
        self._card = Card(
            host=socket.gethostname(),
            node_rank=lines.node_rank_of(comparison.command, os.environ),
            home=str(home),
            settings={
                "the number of nodes": str(agents),
                "--steps": str(comparison.steps),
                "--backend": comparison.backend,
                "the use of --baseline": str(bool(comparison.baseline)),
                "the path of TMPDIR": str(home.parent.resolve()),
                "the release of shardcheck": f"log format {log.FORMAT}",
            },
            command=comparison.command,
            baseline=comparison.baseline,
        )
        self._others: dict[str, Listener[Card]] = {}
        self._has_left = threading.Event()
        self._beating = threading.Thread(target=self._keep_beating, daemon=True)

    @property
    def leads(self) -> bool:
        return not self._card.leader

    def __enter__(self) -> "Agent":
        self._make_the_place()
        self._beating.start()
        try:
            self._meet()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        problem = str(error) if isinstance(error, CannotJudge) else ""
        if error and not problem:
            problem = f"{self._card.who} was interrupted"
        self._card = replace(self._card, stage=Stage.GONE, problem=problem)
        try:
            if self.leads:  # its followers still read its folder
                patience = FAREWELL_SECONDS if error else pulse.SILENT_SECONDS
                self._wait(lambda: not self._team(before=Stage.GONE), patience)
        finally:
            self._has_left.set()
            self._beating.join()
            self._tidy_up()

    # Meeting.

    def _make_the_place(self) -> None:
        try:
            self._place.mkdir(mode=0o700, exist_ok=True)
            found = self._place.lstat()
        except OSError as error:
            raise CannotJudge(f"the nodes cannot meet in {self._place}: {error}") from None
        if self._place.is_symlink() or found.st_uid != self._home.stat().st_uid:
            raise CannotJudge(f"{self._place} is not yours: set TMPDIR to another shared folder")

    def _keep_beating(self) -> None:
        beating: Pulse[Card] = Pulse(self._place / self._name)
        while not self._has_left.wait(POLL_SECONDS):
            if self._card.stage is Stage.MEETING:  # an earlier job may have removed it as it left
                with contextlib.suppress(CannotJudge):
                    self._make_the_place()
            beating.beat(self._card)
        beating.beat(self._card)

    def _meet(self) -> None:
        progress, deadline = Progress(), time.monotonic() + self._patience
        try:
            while self._card.stage is Stage.MEETING:
                cards = self._cards_at_the_meeting()
                progress.show("the nodes", f"{len(cards)} of {self._agents} are in {self._place}")
                leaders = (name for name, card in self._cards() if self._name in card.followers)
                if leader := next(leaders, None):
                    self._others = {leader: self._others[leader]}
                    self._card = replace(self._card, stage=Stage.WORKING, leader=leader)
                elif len(cards) == self._agents and _first_of(cards) == self._name:
                    self._lead(cards)
                elif time.monotonic() > deadline:
                    raise CannotJudge(self._why_they_never_met(cards))
                time.sleep(POLL_SECONDS)
        finally:
            progress.end_line()

    def _cards_at_the_meeting(self) -> dict[str, Card]:
        for name in names_in(self._place):
            if name.startswith(joining.NODE_PREFIX) and name != self._name:
                self._others.setdefault(name, Listener(self._place / name, Card))
        waiting = {name: card for name, card in self._cards() if card.stage is Stage.MEETING}
        return {self._name: self._card} | {
            name: card
            for name, card in waiting.items()
            if self._others[name].has_changed and self._others[name].silent_seconds < LIVE_SECONDS
        }

    def _cards(self) -> list[tuple[str, Card]]:
        cards = ((name, listener.listen()) for name, listener in self._others.items())
        return [(name, card) for name, card in cards if card]

    def _lead(self, cards: Mapping[str, Card]) -> None:
        self._others = {name: self._others[name] for name in cards if name != self._name}
        self._card = replace(self._card, stage=Stage.WORKING, followers=tuple(self._others))
        write_whole(self._home / TEAM, " ".join(self._others).encode())
        for card in cards.values():
            for name, value in self._card.settings.items():
                if card.settings.get(name) != value:
                    raise CannotJudge(
                        f"{self._card.who} and {card.who} differ in {name}: give all the same"
                    )
        ranks = [card.node_rank for card in cards.values() if card.node_rank is not None]
        if len(set(ranks)) < len(ranks):
            raise CannotJudge("two nodes have the same node rank: give each its own")

    def _why_they_never_met(self, cards: Mapping[str, Card]) -> str:
        present = ", ".join(sorted(card.who for card in cards.values()))
        if len(cards) > self._agents:
            return (
                f"{len(cards)} agents came for a job on {self._agents} nodes: {present}. "
                "Give each job its own rendezvous address, or its own TMPDIR"
            )
        return (
            f"only {len(cards)} of {self._agents} nodes came within {self._patience:g} s: "
            f"{present}. Start `shardcheck compare` on each, with the same rendezvous address, and "
            f"set TMPDIR to a folder that they share (here it is {self._home.parent}). "
            "If this machine runs all ranks, give --nodes 1"
        )

    # Working.

    def problem(self) -> str:
        """Why the team cannot go on, if it cannot. A follower watches only its leader."""
        for name, card in self._cards():
            if card.problem:
                return card.problem
            if self.leads and card.leader not in ("", self._name):
                return f"{card.who} has joined another job: give each job its own TMPDIR"
            if card.stage is not Stage.GONE and self._others[name].is_silent:
                return pulse.silence_of(card.who)
        return ""

    def require_all(self) -> None:
        if problem := self.problem():
            raise CannotJudge(problem)

    def _team(self, before: Stage) -> list[Card]:
        """Those who live, and have not reached that stage."""
        cards = self._cards() if self._card.followers or self._card.leader else []
        return [c for name, c in cards if c.stage < before and not self._others[name].is_silent]

    def _wait(self, is_over: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_over() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def conclude(self) -> None:
        """For the leader, once its outcome is in its folder."""
        self._card = replace(self._card, stage=Stage.CLOSING)
        self._wait(lambda: not self._team(before=Stage.CLOSING), 3 * pulse.SILENT_SECONDS)
        self.require_all()
        if late := self._team(before=Stage.CLOSING):
            raise CannotJudge(f"{late[0].who} does not answer")
        self._card = replace(self._card, stage=Stage.DECIDED)

    def follow(self, variables: Mapping[str, str]) -> Path:
        """Takes part in the leader's runs. Returns the leader's folder, with its outcome."""
        leader, done = self._leader(), set[str]()
        home = Path(leader.home)
        while leader.stage < Stage.DECIDED:
            if leader.stage is Stage.CLOSING:
                self._card = replace(self._card, stage=Stage.CLOSING)
            for run in names_in(home):
                if run not in done and LINE in names_in(home / run):
                    done.add(run)
                    self._take_part(RunFolder(home / run, self._name), leader, variables)
            time.sleep(POLL_SECONDS)
            leader = self._leader()
        names_in(home)
        return home

    def _leader(self) -> Card:
        self.require_all()
        card = self._others[self._card.leader].state
        assert card is not None
        if card.problem:
            raise CannotJudge(card.problem)
        return card

    def _take_part(self, folder: RunFolder, leader: Card, variables: Mapping[str, str]) -> None:
        try:
            line = log.decode((folder.path / LINE).read_bytes(), Line)
            folder.local.mkdir(mode=0o700)
        except FileNotFoundError:  # the leader has given up, and will say why
            return
        variables = {**variables, **line.variables, joining.NODE: self._name}
        with contextlib.suppress(OSError):  # the leader is told, if its folder is still there
            take_part(
                folder, self._in_my_words(line, leader), variables, is_called_off=self.problem
            )

    def _in_my_words(self, line: Line, leader: Card) -> str:
        card = self._card
        if line.is_baseline and leader.baseline and card.baseline and leader.baseline in line.text:
            return line.text.replace(leader.baseline, card.baseline)
        if leader.command in line.text:
            return line.text.replace(leader.command, card.command)
        return lines.with_node_rank(line.text, of=card.command)

    # Leaving.

    def _tidy_up(self) -> None:
        """A follower leaves its card to a leader that lives, which must see that it has gone."""
        team = self._cards() if self._card.followers or self._card.leader else []
        lost = [(name, card) for name, card in team if self._others[name].is_silent]
        names = [name for name, _ in (team if self.leads else lost)]
        if self.leads or lost:
            names.append(self._name)
        for _, card in lost:
            if Path(card.home).parent == self._home.parent:
                shutil.rmtree(card.home, ignore_errors=True)
        for name in names_in(self._place):
            with contextlib.suppress(OSError):
                path = self._place / name
                if name in names or path.stat().st_mtime < time.time() - STALE_SECONDS:
                    path.unlink()
        with contextlib.suppress(OSError):  # unless a card is left
            self._place.rmdir()


def _first_of(cards: Mapping[str, Card]) -> str:
    return min(cards, key=lambda name: (cards[name].node_rank or 0, name))
