"""Names what the run had, and `compare` does not judge."""

from harness.judge.verdict import shortlist
from harness.scripts.command import CommandRun
from harness.scripts.judging.sheet import Sheet
from harness.scripts.recording import Recording


def name_unjudged(
    run: Recording, baseline: Recording | None, command: CommandRun, sheet: Sheet
) -> None:
    features = command.folder.features()
    if command.saved_files:
        sheet.leave_out(f"saved files ({shortlist(tuple(command.saved_files))})")
    if "evaluation" in features:
        sheet.leave_out("evaluation")
    if buffers := tuple(run.steps[0].opening.buffers):
        sheet.leave_out(f"buffers ({shortlist(buffers)})")
    if "moving averages" in features:
        sheet.leave_out("moving averages")
    passes = [each for step in run.steps for _, each in step.all_passes()]
    if baseline is None:
        if any(each.random_state for each in passes):
            sheet.leave_out("dropout and other random numbers")
    elif any(process.had_dropout for each in (run, baseline) for process in each.processes):
        sheet.leave_out("dropout", "which was turned off in both")
    if "loss scale" in features or len(run.taken) < len(run.steps):
        sheet.leave_out("the loss scale")
    if not _reaches_an_epochs_end(run):
        sheet.leave_out("an epoch's end", "which was never reached")


def _reaches_an_epochs_end(run: Recording) -> bool:
    """True also for a script without a DataLoader, which is not known to have epochs."""
    by_step = [[p.draw for _, p in step.all_passes() if p.draw] for step in run.steps]
    if not any(by_step) or any(draw.ends_epoch for draws in by_step for draw in draws):
        return True
    # A loader without a length shows its end only by being started again.
    return any(
        earlier and later and earlier[0].epoch != later[-1].epoch and not step.resumes
        for earlier, later, step in zip(by_step, by_step[1:], run.steps[1:], strict=False)
    )
