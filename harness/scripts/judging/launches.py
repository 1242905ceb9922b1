"""What each launch of a command really ran, and whether that is what was asked for."""

from harness.scripts.command import CommandRun
from harness.scripts.judging.samples import match_of
from harness.scripts.judging.sheet import Sheet
from harness.scripts.recording import Recording, Step
from harness.scripts.watching.asked import never_ran


def drop_abandoned_steps(run: Recording) -> None:
    """A launch may resume from an earlier step's checkpoint, and take the later ones again."""
    kept: list[Step] = []
    for step in run.steps:
        if step.resumes and (again := next((s for s in kept[1:] if _redoes(step, s)), None)):
            run.abandoned += len(kept) - kept.index(again)
            del kept[kept.index(again) :]
        step.number = len(kept) + 1
        kept.append(step)
    run.steps = kept


def _redoes(step: Step, earlier: Step) -> bool:
    """The samples may be split otherwise, over another number of ranks."""
    names, match = step.before.of.keys(), match_of(step, earlier)
    if (match.is_seen and not match.is_same) or names != earlier.before.of.keys():
        return False
    return all(step.before.is_as_in(earlier.before, name) for name in names)


def first_steps(run: Recording) -> list[Step]:
    return [step for step in run.steps if step.number == 1 or step.resumes]


def engine_of(step: Step) -> str:
    return " and ".join(step.process.engines) or "plain torch"


def what_ran(run: Recording) -> tuple[str, ...]:
    return tuple(
        f"{engine_of(step)} on {step.process.ranks} rank{'s' if step.process.ranks > 1 else ''}"
        for step in first_steps(run)
    )


def judge_launches(run: Recording, command: CommandRun, has_gpus: bool, sheet: Sheet) -> None:
    for step in first_steps(run):
        for engine, source in never_ran(step.process.asked_engines, step.process.engines).items():
            doubt = f"{source} asks for {engine}, but {engine_of(step)} ran"
            if step.process.ranks == 1:
                doubt += ", on one rank"
            if not has_gpus:
                doubt += ". Many libraries fall back so without a GPU: give --backend emulated"
            sheet.doubt(doubt)
    if command.unreached_trains:
        sheet.doubt(
            f"a later launch of {command.unreached} was never reached, as the command had not come "
            f"to it after {len(run.steps)} steps: have the launch before it end sooner"
        )
    elif run.was_ended:
        following = f", with {command.unreached}" if command.unreached else ""
        why = "where the command was ended"
        sheet.leave_out(f"what follows step {len(run.steps)}{following}", why)
