"""Find the smallest check that fails as this one does."""

import argparse
import dataclasses
import itertools
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from harness.case import Case, UsageError
from harness.cli import check
from harness.judge.verdict import CannotJudge
from harness.ranks import BackendUnavailable, settings
from harness.results.files import write_whole
from harness.status import Status

if TYPE_CHECKING:
    from harness.shrink.search import Attempt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--script FILE] -- <arguments of check>"
    parser.epilog = "exit status: 0 it was shrunk, 2 wrong usage, 125 it does not fail"
    parser.add_argument("--script", type=Path, metavar="FILE", help="write a standalone reproducer")
    parser.add_argument("words", nargs="+", metavar="ARGUMENT", help="as for `shardcheck check`")


def run(arguments: argparse.Namespace) -> int:
    asked, script = check.parse(arguments.words), arguments.script
    if "results" in asked:
        raise UsageError("shrink stores no results: leave out --results")
    if script and (script.exists() or not script.parent.is_dir()):
        raise UsageError(f"{script} {'exists already' if script.exists() else 'is in no folder'}")
    given = {name: getattr(asked, name) for name in ("backend", "timeout") if name in asked}
    try:
        with settings.overridden(**given):
            return _shrink(asked, script)
    except BackendUnavailable as error:
        raise CannotJudge(str(error)) from None


def _shrink(asked: argparse.Namespace, script: Path | None) -> int:
    from harness.run.records import command_for
    from harness.shrink.search import Search

    with tempfile.TemporaryDirectory() as scratch:
        search = Search(_attempt_of(asked), Path(scratch), lambda line: print(line, flush=True))
        if not search.first.fails:
            raise CannotJudge(
                "this check neither diverges nor crashes, so there is nothing to shrink"
            )
        print(f"it fails with {search.first}", flush=True)
        search.shrink()
        print(
            f"after {search.runs} runs it needs: {', '.join(search.needs()) or 'nothing special'}"
        )
    case = search.best.case(_beside(Path(getattr(asked, "engine_config", "config"))))
    if script:
        other_kind = (
            "a crash" if search.outcome.crash else "a race" if search.first.is_a_race else ""
        )
        print(_write_script(case, script, other_kind))
        if script.exists() and (others := search.outcome.others_than(search.first)):
            print(f"  it compares weights, so it may show this case's other fault: {others}")
    print(f"smallest: {command_for(case)}")
    return Status.OK


def _attempt_of(asked: argparse.Namespace) -> "Attempt":
    from harness.engines.deepspeed.declarations.users_config.file import ConfigFile
    from harness.shrink.search import Attempt

    case = check.case_of(asked)
    own = {field.name for field in dataclasses.fields(Case)} | {"mend"}
    own -= {"model", "engine", "engine_config", "model_config"}
    flags = {name: value for name, value in vars(asked).items() if name in own}
    keys = ConfigFile(case.engine_config.path).values if case.engine_config else {}
    return Attempt.of(case, check.options_of(asked), flags, keys)


def _beside(config: Path) -> Path:
    """A name in the current folder that no file has."""
    names = (f"{config.stem}.smallest{number or ''}.json" for number in itertools.count())
    return next(itertools.filterfalse(Path.exists, map(Path, names)))


def _write_script(case: Case, file: Path, other_kind: str) -> str:
    from harness.shrink.script import run_script, script_of

    if other_kind:
        return f"no script: scripts are for wrong numbers, and this is {other_kind}"
    try:
        text = script_of(case)
    except UsageError as error:
        return f"no script: {error}"
    status, said = run_script(text)
    if status != Status.DIVERGES:
        return f"no script: the one that was written does not show it in the weights: {said}"
    write_whole(file, text)
    return f"script: {file}, of {len(text.splitlines())} lines, was run: {said}"
