"""What a shell line and Slurm's variables say of the nodes that a command runs on."""

import contextlib
import hashlib
import re
from collections.abc import Mapping
from string import Template

Variables = Mapping[str, str]

# A launcher with its own options, which end at the script.
_LAUNCHER = re.compile(
    r"(?:\b(?:torchrun|accelerate launch|deepspeed|fabric run)|torch\.distributed\.(?:run|launch))"
    r"\s(?:(?!\S+\.py\b|\s-m\s|[;&|]).|\\\n)*"
)
_COUNT = r"(?:nnodes|num[-_]machines|num[-_]nodes)"
_NODE_RANK = r"(?:node[-_]rank|machine[-_]rank)"
_MEETING_PLACE = (
    r"(?:master[-_](?:addr|port)|rdzv[-_](?:endpoint|id)|main[-_]process[-_](?:ip|port))"
)
_VALUE = r"""[= ]+["']?([^\s"']+)"""
# With these, the line starts the other nodes' ranks itself.
_STARTS_ALL_NODES = re.compile(r"(?<![\w.-])srun\s|(?<![&>|])&(?![&>])")
_FILE_OF_SETTINGS = re.compile(r"[\w./-]+\.(?:sh|bash|slurm|sbatch|ya?ml)\b")
# They would make a lone process wait for the job's other ranks.
_OF_A_TASK = re.compile(
    r"SLURM_(?!CONF).*|PET_.*|PMIX?_.*|OMPI_COMM_.*|(LOCAL_|NODE_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE"
)


def agents_of(command: str, variables: Variables) -> int:
    """How many `shardcheck compare` take part, if this is the command of one of them."""
    line = _expanded(command, variables)
    if _STARTS_ALL_NODES.search(line):
        return 1
    options = " ".join(_LAUNCHER.findall(line))
    counts = re.findall(rf"--{_COUNT}{_VALUE}", options)
    if options and not counts and "PET_NNODES" in variables:
        counts = [variables["PET_NNODES"]]
    least = counts[0].partition(":")[0] if counts else ""  # an elastic job gives a range
    if least == "1" or "--standalone" in options:
        return 1
    if (tasks := tasks_of_srun(variables)) > 1:
        return tasks
    uses_ssh = options.startswith("deepspeed") and not re.search(r"--no[-_]ssh\b", options)
    return int(least) if least.isdigit() and not uses_ssh else 1


def tasks_of_srun(variables: Variables) -> int:
    if "SLURM_PTY_PORT" in variables:  # a shell that someone types in is its step's only task
        return 1
    tasks = variables.get("SLURM_STEP_NUM_TASKS", "")
    return int(tasks) if tasks.isdigit() else 1


def node_rank_of(command: str, variables: Variables) -> int | None:
    given = re.findall(rf"--{_NODE_RANK}{_VALUE}", _expanded(command, variables))
    given += [variables.get(name, "") for name in ("NODE_RANK", "PET_NODE_RANK")]
    if tasks_of_srun(variables) > 1:
        given = [variables.get("SLURM_PROCID", "")]
    return next((int(rank) for rank in given if rank.isdigit()), None)


def job_of(command: str, variables: Variables) -> str:
    """The same for a job's agents, and for no other job that can run at the same time."""
    if tasks_of_srun(variables) > 1:
        names = ["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"]
        facts = [variables.get(name, "") for name in names]
    else:
        line = _expanded(command, variables)
        facts = sorted(set(re.findall(rf"--{_MEETING_PLACE}{_VALUE}", line)))
        if not facts:
            names = ["MASTER_ADDR", "MASTER_PORT", "PET_RDZV_ENDPOINT", "PET_RDZV_ID"]
            facts = [variables.get(name, "") for name in names]
            facts += re.findall(rf"\bMASTER_(?:ADDR|PORT){_VALUE}", line)
            facts += re.findall(r"[\w-]+\.(?:py|sh|bash)\b", line)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def spans_nodes(baseline: str, agents: int, variables: Variables) -> bool:
    """Whether the line, or a file that it names, asks for several nodes."""
    line = _expanded(baseline, variables)
    if "--standalone" in line:
        return False
    texts = [line]
    for name in _FILE_OF_SETTINGS.findall(line):
        with contextlib.suppress(OSError), open(name, errors="replace") as file:
            texts.append(_expanded(re.sub(r"(?m)^\s*#.*", "", file.read()), variables))
    if _LAUNCHER.search(line) and "PET_NNODES" in variables:
        texts.append(f"nnodes={variables['PET_NNODES']}")
    for text in texts:
        if counts := re.findall(rf"(?i){_COUNT}:?{_VALUE}", text):
            least = counts[0].partition(":")[0]
            # A larger number counts something else, such as the nodes of a graph.
            return 1 < int(least) <= agents if least.isdigit() else True
    return False


def with_node_rank(line: str, of: str) -> str:
    """The leader's line, with the node rank that another line has."""
    if given := re.search(rf"--{_NODE_RANK}{_VALUE}", of):
        flag = rf"(--{_NODE_RANK}[= ]+)\S+"
        return re.sub(flag, lambda found: found[1] + given[1], line)
    return line


def for_a_lone_process(variables: Variables) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not _OF_A_TASK.fullmatch(name)}


def _expanded(line: str, variables: Variables) -> str:
    return Template(line).safe_substitute(variables)
