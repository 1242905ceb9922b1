"""The variables that help a script to be a baseline, where its own flags cannot.

A derived baseline's line has those that it needs, and any written one may have them too. This file
has the helps that come before the script, and uses only the standard library. Those that patch a
library are in `harness.scripts.watching.unsharding`.
"""

import os
import re
import shlex
import sys
from collections.abc import Sequence

from harness.startup.imports import CONFIG_SUFFIXES

BATCH_TIMES = "SHARDCHECK_BATCH_TIMES"  # each DataLoader's batches are so many times larger
WHOLE_BATCH = "SHARDCHECK_WHOLE_BATCH"  # it gets all the command's samples, however few it draws
GROUP = "SHARDCHECK_GROUP"  # a process group of one rank is made, if it uses one and has made none
DEVICES = "SHARDCHECK_DEVICES"  # Lightning uses so many
UNSHARDED = "SHARDCHECK_UNSHARDED"  # FSDP and ZeRO keep whole copies, as DDP does
CONFIG = "SHARDCHECK_CONFIG"  # `name=value` for entries of the configs that its arguments name
INSTEAD = "SHARDCHECK_INSTEAD"  # a line that runs in the place of a shell script's training

# A whole number in JSON, YAML or TOML.
CONFIG_ENTRY = r"""(?<![\w.])(?P<name>\w+)(?P<sign>["']?\s*[:=] *)(?P<value>\d+)(?![\w.])"""
LARGEST_CONFIG = 100_000  # bytes
_FROM_A_LAUNCHER = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|CROSS_|NODE_)?(RANK|WORLD_SIZE)|(LOCAL|CROSS)_SIZE|ROLE_NAME"
    r"|MASTER_(ADDR|PORT)|(TORCHELASTIC|SLURMD?|SRUN|OMPI|PMIX?|MPI|MV2)_.*"
)
# Through these, `accelerate launch` and `fabric run` choose an engine. Their other variables, such
# as the precision, belong to the training.
_OF_AN_ENGINE = re.compile(
    r"FSDP_.*|MEGATRON_LM_.*|PARALLELISM_CONFIG_.*|TP_SIZE|LT_STRATEGY"
    r"|ACCELERATE_(USE_(?!CPU).*|DEEPSPEED_.*|CONFIG_DS_FIELDS|GRADIENT_CLIPPING)"
)


def chooses_an_engine(variable: str) -> bool:
    return _OF_AN_ENGINE.fullmatch(variable) is not None


def is_from_a_launcher(variable: str) -> bool:
    return _FROM_A_LAUNCHER.fullmatch(variable) is not None


def program_ends_at(words: Sequence[str]) -> int | None:
    """Where the script's arguments begin in a Python's command line. None if it has no script."""
    position = 1
    while position < len(words) and words[position] not in ("-c", "-"):
        if words[position] == "-m":
            return position + 2
        if not words[position].startswith("-"):
            return position + 1
        position += 2 if words[position] in ("-W", "-X") else 1
    return None


def configs() -> dict[int, str]:
    """By their places in `sys.argv`, the texts of the small config files that it names."""
    texts = {}
    for position, word in enumerate(sys.argv):
        path = word.rpartition("=")[2]
        is_a_config = path.endswith(CONFIG_SUFFIXES) and os.path.isfile(path)
        if is_a_config and os.path.getsize(path) <= LARGEST_CONFIG:
            with open(path, errors="surrogateescape") as file:
                texts[position] = file.read()
    return texts


def before_the_script(scratch: str) -> None:
    if INSTEAD in os.environ:
        _run_instead(scratch)
    _use_changed_configs(scratch)


def _use_changed_configs(scratch: str) -> None:
    """Puts copies with other values in the place of the configs in `sys.argv`."""
    values = dict(entry.split("=", 1) for entry in os.environ.get(CONFIG, "").split())

    def with_its_value(entry: re.Match[str]) -> str:
        return entry["name"] + entry["sign"] + values.get(entry["name"], entry["value"])

    for position, text in configs().items():
        new_text = re.sub(CONFIG_ENTRY, with_its_value, text)
        if new_text != text:
            name, equals, path = sys.argv[position].rpartition("=")
            copy = os.path.join(scratch, f"{os.getpid()}-{position}-{os.path.basename(path)}")
            with open(copy, "w", errors="surrogateescape") as file:
                file.write(new_text)
            sys.argv[position] = name + equals + copy


def _run_instead(scratch: str) -> None:
    """If this Python is the training, the first of its ranks becomes the line. The others end."""
    line, end = os.environ[INSTEAD], program_ends_at(sys.orig_argv)
    if end is None or sys.orig_argv[end - 1] not in shlex.split(line):
        return
    if sys.orig_argv[end - 1] == "torch.distributed.run":  # the line may start one too
        return
    try:
        os.close(os.open(os.path.join(scratch, "replaced"), os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        os._exit(0)
    for name in list(os.environ):
        if name == INSTEAD or is_from_a_launcher(name) or chooses_an_engine(name):
            del os.environ[name]
    os.execv("/bin/sh", ["sh", "-c", line])
