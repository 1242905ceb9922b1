"""Tries lines until one process trains on the command's whole batch, and lines for its relatives.

First the script must run alone at all: without a launcher's variables if it can, since it then
often leaves out its wrappers too, and else as the only rank. Then the samples that it read in a
step tell by what factor its batch is short. Where the lines differ only in the script's arguments
and in our variables, each try is a fork of the same paused Python.
"""

import dataclasses
import itertools
import re
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from harness.checkers.asked_engines import engine_of
from harness.events.recording import Recording
from harness.events.steps import Step
from harness.judge.verdict import CannotJudge
from harness.ranks.ports import free_port
from harness.scripts.baseline import BaselineRuns
from harness.scripts.deriving import parallelism
from harness.scripts.deriving.parallelism import Sizes
from harness.scripts.deriving.starts import Start
from harness.startup import helps

MOST_TRIES = 14
_REFUSED_ITS_FLAGS = re.compile(r"error: (argument|unrecognized|the following)|usage: ")
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemoryError|can't allocate memory|exit status 137")
_HAS_NO_GROUP = "Default process group has not been initialized"
_WITHOUT_SHARDS = ("plain torch", "DDP")


class NoBaseline(Exception):
    """Its text says why none can be derived."""


class Found(NamedTuple):
    line: str
    runs: BaselineRuns


class _Way(NamedTuple):
    """Of running the script alone, with the command's own batch flags."""

    start: Start
    is_in_the_shell: bool  # it takes the place of the launch in the command's shell script


def samples_in(step: Step) -> int:
    """A packed batch has one row for many samples, so its indices count where it has them."""
    passes = [forward for _, forward in step.all_micro_batches(cleared_too=True)]
    if all(forward.batch and forward.batch.indices for forward in passes):
        return sum(len(p.batch.indices or ()) for p in passes if p.batch)
    return sum(len(forward.samples.digests) or 1 for forward in passes if forward.samples)


def sizes_of(step: Step) -> Sizes:
    data_ranks, batch = len(step.data_ranks), samples_in(step)
    passes = len(step.micro_batches(step.data_ranks[0], cleared_too=True)) or 1
    return Sizes(
        ranks=len(step.ranks),
        data_ranks=data_ranks,
        passes=passes,
        micro_batch=batch // (data_ranks * passes),
        batch=batch,
    )


class Search:
    def __init__(
        self,
        command_line: str,
        command: Recording,
        launches: Sequence[Start],
        run_baseline: Callable[[str], BaselineRuns],
        *,
        prepares_files: bool = False,
        spans_nodes: bool = False,
    ) -> None:
        """`prepares_files` says that the command wrote some before its training started."""
        self._command_line, self._command, self._launches = command_line, command, launches
        self._run_baseline, self._prepares_files = run_baseline, prepares_files
        self._spans_nodes = spans_nodes
        self.sizes = sizes_of(command.steps[0])
        self._process = command.steps[0].process
        self._port = free_port()
        self._tried: set[str] = set()
        self._failures: list[str] = []
        self._last_error = ""
        self._through = launches[0]  # the first launch, set to go on past any resume
        self._way: _Way | None = None

    def whole_batch(self) -> Found:
        """Raises `NoBaseline` if no line does it."""
        self._require_something_to_compare()
        starts = [self._launches[0]]
        if len(self._launches) > 1:
            starts = parallelism.running_through(self._launches)
        for start in starts:
            self._through = start
            found = self._first_that_runs()
            if found is None:
                continue
            found = self._with_the_whole_batch(found)
            if len(found.runs.run.steps) >= self._last_launch().number:
                self._require_another_training(found.runs.run)
                return found
            self._reject(found, "ends before the step at which the command resumes")
        raise NoBaseline(self._why_none())

    def one_share(self, samples: int) -> Found | None:
        """The same process with a smaller batch, as its flags may also divide the loss."""
        assert self._way is not None
        start = parallelism.in_one_pass(self._way.start, self.sizes, samples)
        self._tried.clear()
        return self._try(self._way._replace(start=start))

    def plain_data_parallelism(self) -> Found:
        """On as many ranks as read their own samples in the command, and with its passes."""
        assert self._way is not None
        self._tried, self._failures = set(), []
        is_the_commands = self.sizes.ranks == self.sizes.data_ranks and len(self._launches) == 1
        needs_its_launcher = self._spans_nodes and is_the_commands
        for way in () if needs_its_launcher else self._ways_on_the_data_ranks(self._way):
            found = self._try(way, ranks=self.sizes.data_ranks)
            if found and self._reads_as_many(found):
                return found
            if found:
                self._reject(found, "reads another number of samples than the command")
        if is_the_commands:  # the script may need its own launcher
            line = f"export {helps.UNSHARDED}=1; {self._command_line}"
            if found := self._try_line(line, ranks=self.sizes.data_ranks):
                return found
        raise NoBaseline(self._why_none())

    # Whether there can be one.

    def _last_launch(self) -> Step:
        steps = [s for s in self._command.steps if s.resumes and s.process.is_new_launch]
        return steps[-1] if steps else self._command.steps[0]

    def _require_something_to_compare(self) -> None:
        last = self._last_launch()
        has_other_ranks = len(last.data_ranks) != self.sizes.data_ranks
        if has_other_ranks and samples_in(last) != self.sizes.batch:
            raise NoBaseline(
                f"its first launch reads {self.sizes.batch} samples in a step, and its last "
                f"{samples_in(last)}"
            )
        if self.sizes.passes == 1:
            self._require_another_training(None)

    def _require_another_training(self, baseline: Recording | None) -> None:
        """A baseline that only repeats the command would agree with any fault."""
        step = self._command.steps[0]
        if self.sizes.ranks > 1 or len(self._launches) > 1:
            return
        if baseline is None:
            is_the_same = engine_of(step) == "plain torch"
        else:
            theirs = baseline.steps[0]
            is_the_same = engine_of(theirs) == engine_of(step) and sizes_of(theirs) == self.sizes
        if is_the_same:
            raise NoBaseline("the command is one process, and nothing in it could be turned off")

    # Running alone.

    def _first_that_runs(self) -> Found | None:
        for way in self._ways_alone():
            self._way = way
            start = parallelism.in_one_pass(way.start, self.sizes, self.sizes.batch)
            found = self._try(way._replace(start=start))
            if found is None and _OUT_OF_MEMORY.search(self._last_error):
                found = self._try(way)
            if found:
                return found
        # The larger batch may be what it has failed on.
        for way in itertools.islice(self._ways_alone(), 2):
            self._way = way
            if found := self._try(way):
                return found
        return None

    def _ways_alone(self) -> Iterator[_Way]:
        start = parallelism.on_data_ranks(self._through, self.sizes, data_ranks=1)
        start = self._with_lightning_on(start.alone(self._process.uses_cuda), devices=1)
        for turned_off in parallelism.without_sharding(start):
            yield _Way(turned_off, self._prepares_files)
            if not _REFUSED_ITS_FLAGS.search(self._last_error):
                as_a_rank = self._unsharded(turned_off.as_the_only_rank(self._port))
                yield _Way(as_a_rank, self._prepares_files)
                if _HAS_NO_GROUP in self._last_error:
                    yield _Way(as_a_rank.with_variables({helps.GROUP: "1"}), self._prepares_files)
        as_a_rank = start.as_the_only_rank(self._port).with_variables(start.engine_variables)
        if self.sizes.ranks > self.sizes.data_ranks or self._command_has_shards_by_hand():
            for changed in parallelism.with_unnamed_groups_off(as_a_rank, self.sizes):
                yield _Way(changed, self._prepares_files)
        variables = {n: v for n, v in as_a_rank.variables.items() if n != helps.UNSHARDED}
        yield _Way(dataclasses.replace(as_a_rank, variables=variables), self._prepares_files)
        if not self._prepares_files and re.search(r"mkdir|\.(ba)?sh\b", self._command_line):
            yield _Way(start, is_in_the_shell=True)
            yield _Way(as_a_rank, is_in_the_shell=True)

    def _command_has_shards_by_hand(self) -> bool:
        return engine_of(self._command.steps[0]) == "plain torch"

    def _with_lightning_on(self, start: Start, devices: int) -> Start:
        """It starts its own ranks, and the script may have their number in its code."""
        if self._process.versions.keys().isdisjoint({"lightning", "pytorch_lightning"}):
            return start
        return self._unsharded(start).with_variables({helps.DEVICES: str(devices)})

    def _unsharded(self, start: Start) -> Start:
        if engine_of(self._command.steps[0]) in _WITHOUT_SHARDS:
            return start
        return start.with_variables({helps.UNSHARDED: "1"})

    def _ways_on_the_data_ranks(self, alone: _Way) -> Iterator[_Way]:
        ranks = self.sizes.data_ranks
        if ranks == 1:
            yield alone
            return
        start = parallelism.on_data_ranks(self._through, self.sizes, ranks)
        start = self._with_lightning_on(self._unsharded(start), devices=ranks)
        # These may hold the threshold for clipping, which is part of the training.
        with_engine = start.with_variables(start.engine_variables)
        starts = [*parallelism.without_sharding(start), with_engine]
        if "DeepSpeed" in engine_of(self._command.steps[0]):
            starts.insert(0, with_engine)
        for plain in starts:
            yield alone._replace(start=plain.under_torchrun(ranks) if plain.is_a_rank else plain)

    # The whole batch.

    def _reads_as_many(self, found: Found) -> bool:
        ours = found.runs.command.steps[0]
        theirs = (found.runs.unordered_run or found.runs.run).steps[0]
        match = ours.match(theirs)
        return match.is_same or not match.is_seen or samples_in(ours) == samples_in(theirs)

    def _with_the_whole_batch(self, found: Found) -> Found:
        """`found` runs, with the batch flags that their names and values have suggested."""
        assert self._way is not None
        # Only the placing of hand-written shards has shown which ranks read the same samples.
        self.sizes = sizes_of(found.runs.command.steps[0])
        if self._reads_as_many(found):
            return found
        in_one_pass = parallelism.in_one_pass(self._way.start, self.sizes, self.sizes.batch)
        first_line, first_count = found.line, self._reject_the_count(found)
        for start in (in_one_pass, self._way.start):
            way = self._way._replace(start=start)
            count = first_count if self._line_of(way) == first_line else 0
            if other := self._try(way):
                if self._reads_as_many(other):
                    return other
                count = self._reject_the_count(other)
            for larger in self._with_larger_batches(start, count):
                if other := self._try(way._replace(start=larger)):
                    if self._reads_as_many(other):
                        return other
                    self._reject_the_count(other)
        handed = self._try_line(with_the_whole_batch(first_line), ranks=1, is_the_last=True)
        if handed and handed.runs.command.steps[0].match(handed.runs.run.steps[0]).is_same:
            return handed
        raise NoBaseline(self._why_none())

    def _with_larger_batches(self, start: Start, count: int) -> Iterator[Start]:
        if not count or count >= self.sizes.batch or self.sizes.batch % count:
            return
        factor = self.sizes.batch // count
        if any(map(_OUT_OF_MEMORY.search, self._failures)):
            # Only then, since it relies on the script's accumulation being right.
            yield from parallelism.with_more_passes(start, factor)
            return
        yield from parallelism.with_a_larger_batch(start, factor)
        if any(forward.batch for _, forward in self._command.steps[0].all_micro_batches()):
            yield start.with_variables({helps.BATCH_TIMES: str(factor)})
        yield from parallelism.with_a_larger_unnamed_batch(start, self.sizes, factor)

    # Single tries.

    def _line_of(self, way: _Way) -> str:
        if way.is_in_the_shell:
            line = way.start.line_in_its_folder
            return f"export {helps.INSTEAD}={shlex.quote(line)}; {self._command_line}"
        return way.start.line

    def _try(self, way: _Way, ranks: int = 1) -> Found | None:
        return self._try_line(self._line_of(way), ranks)

    def _try_line(self, line: str, ranks: int, is_the_last: bool = False) -> Found | None:
        """None if it fails, or has been tried."""
        if line in self._tried or (len(self._tried) >= MOST_TRIES and not is_the_last):
            return None
        self._tried.add(line)
        self._last_error = ""
        try:
            found = Found(line, self._run_baseline(line))
        except CannotJudge as error:
            self._last_error = str(error)
            if not str(error).startswith("the baseline") or "--timeout" in str(error):
                # It has run, and another line would fare no better.
                raise NoBaseline(f"with `{line}`, {error}") from None
            self._failures.append(f"`{line}`{str(error).removeprefix('the baseline')}")
            return None
        if (count := len(found.runs.run.steps[0].ranks)) != ranks:
            self._reject(found, f"trains on {count} ranks")
            return None
        return found

    def _reject_the_count(self, found: Found) -> int:
        count = samples_in((found.runs.unordered_run or found.runs.run).steps[0])
        self._reject(found, f"reads {count} samples in a step, and the command {self.sizes.batch}")
        return count

    def _reject(self, found: Found, why: str) -> None:
        self._failures.append(f"`{found.line}` {why}")
        discard(found)

    def _why_none(self) -> str:
        """A line that ran has come furthest. Else a script's error tells more than its parser's."""
        ran = [failure for failure in self._failures if "\n" not in failure]
        crashed = [f for f in self._failures if not _REFUSED_ITS_FLAGS.search(f)]
        as_a_rank = [failure for failure in crashed if "WORLD_SIZE=1" in failure]
        return (ran or as_a_rank or crashed or self._failures)[0]


def with_the_whole_batch(line: str) -> str:
    if line.startswith("export "):
        return f"export {helps.WHOLE_BATCH}=1; {line}"
    folder = re.match(r"(cd ('[^']*'|\S+) && )?", line)
    assert folder is not None
    return f"{folder[0]}{helps.WHOLE_BATCH}=1 {line[folder.end() :]}"


def discard(found: Found) -> None:
    if folder := found.runs.run.store.folder:
        shutil.rmtree(folder, ignore_errors=True)
