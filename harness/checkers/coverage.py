"""Names what the run had that no checker judges, so that an agreement is not taken for more."""

from collections.abc import Iterator

from harness.checkers.base import Checker, Context, Doubt, Need, NotJudged, Result
from harness.events.records import Noticed
from harness.events.steps import Ended, Step
from harness.judge.verdict import shortlist


class Coverage(Checker):
    subject = "what the verdict covers"
    events = (Step, Noticed, Ended)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._steps = 0
        self._features: set[str] = set()
        self._buffers: tuple[str, ...] = ()
        self._draws_random_numbers = self._had_dropout = self._reached_an_epochs_end = False
        self._epoch: int | None = None  # of the latest batch from a DataLoader

    def feed(self, event: Step | Noticed | Ended) -> Iterator[Result]:
        if isinstance(event, Step):
            self._note_step(event)
        elif isinstance(event, Noticed):
            self._features.add(event.feature)
        else:
            yield from self._what_follows(event)
            yield from self._left_out(event)

    def _note_step(self, step: Step) -> None:
        self._steps = step.number
        self._buffers = self._buffers or tuple(step.first.buffers)
        self._had_dropout |= any(began.process.had_dropout for began in step.began.values())
        if step.is_skipped:
            self._features.add("loss scale")
        passes = [forward for _, forward in step.all_micro_batches()]
        self._draws_random_numbers |= any(forward.random_state for forward in passes)
        if batches := [forward.batch for forward in passes if forward.batch]:
            # A loader without a length shows its end only by being started again.
            restarted = self._epoch not in (None, batches[-1].epoch) and not step.resumes
            self._reached_an_epochs_end |= restarted or any(b.ends_epoch for b in batches)
            self._epoch = batches[0].epoch

    def _what_follows(self, ended: Ended) -> Iterator[Result]:
        if ended.unreached_trains:
            yield Doubt(
                f"a later launch of {ended.unreached} was never reached, as the command had not "
                f"come to it after {self._steps} steps: have the launch before it end sooner"
            )
        elif ended.was_stopped:
            what = f"what follows step {self._steps}"
            if ended.unreached:
                what += f", with {ended.unreached}"
            yield NotJudged(what, "where the command was ended")

    def _left_out(self, ended: Ended) -> Iterator[NotJudged]:
        if ended.saved_files:
            yield NotJudged(f"saved files ({shortlist(ended.saved_files)})")
        if "evaluation" in self._features:
            yield NotJudged("evaluation")
        if self._buffers:
            yield NotJudged(f"buffers ({shortlist(self._buffers)})")
        if "moving averages" in self._features:
            yield NotJudged("moving averages")
        if self.context.offers(Need.BASELINE):
            theirs = self.context.baseline.run.processes
            if self._had_dropout or any(process.had_dropout for process in theirs):
                yield NotJudged("dropout", "which was turned off in both")
        elif self._draws_random_numbers:
            yield NotJudged("dropout and other random numbers")
        if "loss scale" in self._features:
            yield NotJudged("the loss scale")
        # A script without a DataLoader is not known to have epochs.
        if self._epoch is not None and not self._reached_an_epochs_end:
            yield NotJudged("an epoch's end", "which was never reached")
