"""How a rank of the command was started, and lines that start the same script otherwise.

No launcher's flags are parsed. Each Python notes its own arguments, folder and variables as it
starts, which is after the shell, the launcher and their config files have had their say. Taking
away what the launcher added leaves a line for the script alone. This file needs no torch.
"""

import ast
import dataclasses
import functools
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import startup
from harness.masking.names import is_secret
from harness.scripts import uploads
from harness.scripts.folder import RunFolder
from harness.scripts.warm import can_pause
from harness.startup.helps import chooses_an_engine, is_from_a_launcher, program_ends_at

# What a shell, a launcher or an import sets for itself, and what only repeats a default.
_INCIDENTAL = re.compile(
    r"(_|PWD|OLDPWD|SHLVL|PYTHONUNBUFFERED|LC_CTYPE|OMP_NUM_THREADS|KMP_\w+|SHARDCHECK_\w+"
    r"|GIT_DISCOVERY_ACROSS_FILESYSTEM|TORCHINDUCTOR_CACHE_DIR|CUDA_MODULE_LOADING"
    r"|PYTORCH_NVML_BASED_CUDA_CHECK|TORCH_NCCL_ASYNC_ERROR_HANDLING)=.*"
    r"|ACCELERATE_(DYNAMO_MODE=default|\w+=(False|false|no|NO))|LT_(DEVICES|NUM_NODES|CLI_USED)=.*",
    re.DOTALL,
)
_ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
_ONE_TASK = {
    "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0", "SLURM_NTASKS": "1",
    "SLURM_NPROCS": "1", "SLURM_NNODES": "1", "SLURM_NTASKS_PER_NODE": "1",
}  # fmt: skip
_LOCAL_RANK_FLAG = re.compile(r"--local[-_]rank=\d+")
_TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node"


@dataclass(frozen=True, kw_only=True)
class Start:
    """One Python's command line."""

    python: str  # its path
    program: tuple[str, ...]  # Python's own options, and then the script or `-m` and the module
    arguments: tuple[str, ...]
    folder: str
    configs: tuple[str, ...] = ()  # the texts of those that its arguments name
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)  # beside ours
    engine_variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # These reach the baseline apart from its line, which is printed and stored.
    secrets: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    launcher_variables: frozenset[str] = frozenset()  # their names
    local_rank_flag: str = ""  # such as --local_rank, if the launcher has added one
    time: float = 0.0

    @classmethod
    def read(cls, file: Path) -> "Start | None":
        """None for a Python that runs no file or module."""
        python, words, folder, environment, configs = ast.literal_eval(file.read_text())
        end = program_ends_at(words)
        if end is None:
            return None
        added = _added_variables(environment)
        secrets = {n: v for n, v in added.items() if is_secret(n, v) or "\n" in v}
        added = {name: value for name, value in added.items() if name not in secrets}
        rank_flags = [word for word in words[end:] if _LOCAL_RANK_FLAG.fullmatch(word)]
        return cls(
            python=python,
            program=tuple(word for word in words[1:end] if word != "-u"),
            arguments=tuple(word for word in words[end:] if word not in rank_flags),
            folder=folder,
            configs=tuple(configs),
            variables={n: v for n, v in added.items() if not chooses_an_engine(n)},
            engine_variables={n: v for n, v in added.items() if chooses_an_engine(n)},
            secrets=secrets,
            launcher_variables=frozenset(filter(is_from_a_launcher, environment)),
            local_rank_flag=rank_flags[0].partition("=")[0] if rank_flags else "",
            time=file.stat().st_mtime,
        )

    @property
    def is_a_rank(self) -> bool:
        """Whether a launcher has started it. A batch job's own shell has SLURM_PROCID too."""
        is_a_task = "SLURM_STEP_ID" in self.launcher_variables - os.environ.keys()
        return is_a_task or not self.launcher_variables.isdisjoint({"LOCAL_RANK", "RANK"})

    def with_variables(self, variables: Mapping[str, str]) -> "Start":
        return dataclasses.replace(self, variables={**self.variables, **variables})

    def with_arguments(self, arguments: Sequence[str]) -> "Start":
        return dataclasses.replace(self, arguments=tuple(arguments))

    def alone(self, uses_gpus: bool = False) -> "Start":
        """One process that sees one GPU, since Trainer and Lightning would take them all."""
        # shardcheck may itself run inside a job of several tasks.
        one = _ONE_RANK | _ONE_TASK
        variables = {name: value for name, value in one.items() if name in os.environ}
        visible = {**os.environ, **self.variables}.get("CUDA_VISIBLE_DEVICES")
        if visible or (visible is None and (uses_gpus or os.path.exists("/dev/nvidiactl"))):
            variables["CUDA_VISIBLE_DEVICES"] = (visible or "0").partition(",")[0]
        return self.with_variables(variables)

    def as_the_only_rank(self, port: int) -> "Start":
        """With what a launcher would give it, for a script that needs a process group."""
        variables = _ONE_RANK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        if "SLURM_PROCID" in self.launcher_variables:
            variables |= _ONE_TASK
        flag = [f"{self.local_rank_flag}=0"] if self.local_rank_flag else []
        return self.with_variables(variables).with_arguments([*flag, *self.arguments])

    def under_torchrun(self, ranks: int) -> "Start":
        program = self.program[-2:] if "-m" in self.program else self.program[-1:]
        # Without the dashes, torchrun would take a flag such as --m for an abbreviation of its own.
        words = (*_TORCHRUN.split(), str(ranks), *program[:-1], "--", program[-1])
        return dataclasses.replace(self, program=words)

    @property
    def line_in_its_folder(self) -> str:
        python, variables = self.python, dict(self.variables)
        if "PATH" not in variables and _is_on_the_path(python):
            python = "python"
        assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
        if "PYTHONPATH" in variables and python != "python":
            # Only a Python from the PATH gets our `sitecustomize` back by itself.
            index = list(variables).index("PYTHONPATH")
            assignments[index] = f'PYTHONPATH="$PYTHONPATH":{shlex.quote(variables["PYTHONPATH"])}'
        return " ".join([*assignments, shlex.join([python, *self.program, *self.arguments])])

    @property
    def line(self) -> str:
        line = self.line_in_its_folder
        if self.folder == os.getcwd():
            return line
        is_below = Path(self.folder).is_relative_to(Path.cwd())
        folder = os.path.relpath(self.folder) if is_below else self.folder
        return f"cd {shlex.quote(folder)} && {line}"


def likely_baseline(command: str, folder: RunFolder) -> str | None:
    """While the command runs, as soon as one of its Pythons looks like the training.

    It is a line whose paused Python will serve the derived baseline, whatever its flags turn out to
    be. A wrong guess costs only the imports.
    """
    for file in folder.path.glob("start-*"):
        start = _read_once(file)
        if start is None:
            continue
        # A script that starts its own ranks, as under Lightning.
        is_the_command = can_pause(command) and f" {start.program[-1]} " in f"{command} "
        if start.is_a_rank or (is_the_command and start.program[-1].endswith(".py")):
            return start.alone().line
    return None


@functools.cache
def _read_once(file: Path) -> Start | None:
    return Start.read(file)


def _added_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Those that the user's line, a shell script or a launcher's config has set."""
    ours = uploads.variables(is_baseline=False, scratch=Path())
    # Accelerate passes each variable on in upper case too.
    inherited_as = {name.upper(): value for name, value in os.environ.items()} | dict(os.environ)
    added = {}
    for name, value in environment.items():
        inherited = inherited_as.get(name)
        if name in ("PATH", "PYTHONPATH"):
            value, inherited = _without_our_folders(value), _without_our_folders(inherited or "")
        is_the_users = not (name in ours or is_from_a_launcher(name))
        is_incidental = _INCIDENTAL.fullmatch(f"{name}={value}") or not name.isidentifier()
        if is_the_users and value != inherited and not is_incidental:
            added[name] = value
    return added


def _without_our_folders(path: str) -> str:
    entries = filter(None, path.split(os.pathsep))
    shims = re.compile(r".*/shardcheck-[^/]+/bin")
    return os.pathsep.join(e for e in entries if e != startup.FOLDER and not shims.fullmatch(e))


def _is_on_the_path(python: str) -> bool:
    """Two virtual environments may link to one file, so the folder counts too."""
    found = shutil.which("python")
    if not found or Path(found).absolute().parent != Path(python).parent:
        return False
    return os.path.samefile(found, python)
