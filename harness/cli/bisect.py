"""Find the first release or commit in which a case diverges, a test fails, or either drifts."""

import argparse
import contextlib
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from harness.bisect.commits import Commits
from harness.bisect.history import History
from harness.bisect.hunt import Hunt
from harness.bisect.releases import Releases
from harness.bisect.trials import Trials
from harness.cache import cache_folder
from harness.case import UsageError, files_in
from harness.cli import check, compare
from harness.judge.verdict import CannotJudge
from harness.results.record import FORMAT
from harness.results.store import read_results
from harness.status import Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s (--releases PACKAGE | --repo PATH) --good A --bad B [--drift [DIR]] "
        "-- (<arguments of check> | compare <its arguments> | pytest <its arguments>)"
    )
    parser.epilog = "exit status: 0 found, 2 wrong usage or wrong ends, 125 cannot tell"
    over = parser.add_mutually_exclusive_group(required=True).add_argument
    over("--releases", metavar="PACKAGE", help="over its releases, which go into a cache")
    over("--repo", type=Path, metavar="PATH", help="over its commits, in a worktree")
    add = parser.add_argument
    add("--good", required=True, metavar="A", help="a release or commit that agrees")
    add("--bad", required=True, metavar="B", help="a later one that does not")
    add(
        "--drift",
        nargs="?",
        const="",
        metavar="DIR",
        help="follow a change within bounds, from the good end's result or its stored one in DIR",
    )
    add(
        "words",
        nargs="+",
        metavar="-- MODEL --engine NAME ...",
        help="as for `shardcheck check`; or `compare` or `pytest`, and then its arguments",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.words[0] == "shardcheck":  # a `repeat:` line, pasted whole
        del arguments.words[0]
    if arguments.words[1:3] == ["-m", "pytest"]:
        del arguments.words[:2]
    if arguments.words[:1] not in (["check"], ["compare"], ["pytest"]):
        arguments.words.insert(0, "check")
    files = _files_named(arguments.words)
    stored = read_results(Path(arguments.drift)) if arguments.drift else ()
    for damaged in (record for record in stored if record.is_damaged):
        print(f"shardcheck: {damaged.id}: {damaged.message}", file=sys.stderr)
    history: History
    if arguments.repo:
        history = Commits(arguments.repo, arguments.good, arguments.bad)
    else:
        history = Releases(arguments.releases, arguments.good, arguments.bad)

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(_progress_folder(arguments, history, files))
        if isinstance(history, Commits):
            stack.callback(history.close)
            history.open(folder / "worktree")
        hunt = Hunt(history, Trials(history, arguments.words, folder), arguments.drift is not None)
        hunt.confirm_ends(stored)
        suspects = hunt.search()
    for version, symptoms in hunt.other_kinds.items():
        print(f"stepped over {history.describe(version)}, which diverges in another way:")
        print(*(f"  {symptom}" for symptom in symptoms), sep="\n")
    if len(suspects) > 1:
        print("what lies between the last good and a bad one cannot be judged for this bug")
        print(f"first bad: one of {', '.join(suspects)}")
        return Status.CANNOT_JUDGE
    print(f"\n{history.describe(suspects[0])}: {hunt.verdict_of(suspects[0])}\n")
    print(f"first bad: {suspects[0]}")
    return Status.OK


def _files_named(words: list[str]) -> list[Path]:
    """A mistake in the arguments of `check` or `compare` shows here, before anything runs."""
    command, *rest = words
    if command == "pytest":
        if any(word.startswith("--dist-results") for word in rest):
            raise UsageError("bisect stores its own results: leave out --dist-results")
        paths = [Path(word.partition("::")[0]) for word in rest if not word.startswith("-")]
        return [*paths, *(file for path in paths for file in sorted(path.glob("*.py")))]
    case = (compare if command == "compare" else check).parse(rest)
    if getattr(case, "results", None):
        raise UsageError("bisect stores its own results: leave out --results")
    if command == "compare":
        return list(map(Path, " ".join([case.baseline or "", *case.words]).split()))
    return [*files_in(case.model, case.engine), Path(getattr(case, "engine_config", ""))]


@contextlib.contextmanager
def _progress_folder(
    arguments: argparse.Namespace, history: History, files: list[Path]
) -> Iterator[Path]:
    """It outlasts only an interruption, and serves only the same bisection of the same files."""
    contents = [file.read_bytes() for file in map(Path.expanduser, files) if os.path.isfile(file)]
    facts = [arguments.releases, history.good, history.bad, arguments.words, contents]
    facts += [sys.prefix, os.getcwd(), os.environ.get("PYTHONPATH"), FORMAT]
    folder = cache_folder() / "bisections" / hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(f"{folder}.lock").acquire(timeout=0)
    except Timeout:
        raise UsageError("the same bisection is running already") from None
    with lock:
        try:
            yield folder
        except KeyboardInterrupt:
            print("\ninterrupted; the same command goes on from here", file=sys.stderr)
            raise
        except (UsageError, CannotJudge):
            shutil.rmtree(folder)
            raise
        else:
            shutil.rmtree(folder)
