"""Picks the subcommand, and turns what it raises into an exit status."""

import argparse
import atexit
import contextlib
import errno
import gc
import importlib
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from harness.case import UsageError
from harness.judge.verdict import CannotJudge
from harness.masking import MaskedStream, unmasked
from harness.status import Status
from harness.termination import sigterm_interrupts
from harness.unexpected import described

# By name, the module of each.
COMMANDS = {
    **{name: name for name in ("run", "check", "compare", "bugs", "shrink", "bisect", "nightly")},
    **{"diff": "diff", "report": "report", "doctor": "doctor", "list": "listing"},
}


def main(words: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if words is None else words)
    command = shlex.join(words)
    with (
        contextlib.redirect_stdout(MaskedStream(sys.stdout, command)),
        contextlib.redirect_stderr(MaskedStream(sys.stderr, command)),
    ):
        return _status_of(words)


def _status_of(words: list[str]) -> int:
    # Or Python spends a second on torch's objects, as it exits.
    atexit.register(gc.freeze)
    try:
        arguments = _parse([unmasked(word) for word in words])
        with sigterm_interrupts():
            return arguments.run(arguments)
    except UsageError as error:
        print(f"shardcheck: {error}", file=sys.stderr)
        return Status.WRONG_USAGE
    except CannotJudge as error:
        print(f"shardcheck: cannot judge: {error}", file=sys.stderr)
        return Status.CANNOT_JUDGE
    except KeyboardInterrupt:
        return Status.INTERRUPTED
    except BrokenPipeError:  # as into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        # Left to Python, this would exit with 1, which `git bisect run` reads as a divergence.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            print(f"shardcheck: a disk is full: {error}", file=sys.stderr)
        else:
            failed = " ".join(["shardcheck", *(word for word in words[:1] if word in COMMANDS)])
            print(f"{failed} failed: {described(error)}", file=sys.stderr)
            print("This is a fault of shardcheck, and no verdict on your code.", file=sys.stderr)
        return Status.CANNOT_JUDGE


def _parse(words: list[str]) -> argparse.Namespace:
    if words[:1] == ["run"]:  # argparse would take pytest's flags for its own
        return argparse.Namespace(run=_module_of("run").run, words=words[1:])
    parser = argparse.ArgumentParser(
        prog="shardcheck", description="Does sharded training compute what plain DDP computes?"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in [word for word in words[:1] if word in COMMANDS] or COMMANDS:
        module = _module_of(name)
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser.parse_args(words)


def _module_of(command: str) -> ModuleType:
    return importlib.import_module(f"harness.cli.{COMMANDS[command]}")
