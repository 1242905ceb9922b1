"""Several agents, as threads. suites/test_several_machines.py has whole runs."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.events import log
from harness.judge.verdict import CannotJudge
from harness.scripts.comparison import Comparison
from harness.scripts.folder import Plan, RunFolder
from harness.scripts.launching import Launcher
from harness.scripts.machines import lines, pulse
from harness.scripts.machines.meeting import Agent

SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}


@pytest.mark.parametrize(
    ("command", "variables", "agents"),
    [
        ("torchrun --nnodes 2 --node-rank 1 train.py", {}, 2),
        ("torchrun --nnodes=$N train.py", {"N": "3"}, 3),
        ("python -m torch.distributed.run --nnodes=2:4 train.py", {}, 2),
        ("torchrun train.py", {"PET_NNODES": "2"}, 2),
        ("accelerate launch --num_machines 2 train.py", {}, 2),
        ("deepspeed --no_ssh --num_nodes 2 train.py", {}, 2),
        ("torchrun --nnodes 2 a.py > log 2>&1 && torchrun --nnodes 2 a.py", {}, 2),
        ("python train.py", SRUN, 4),
        ("python train.py", SRUN | {"SLURM_PTY_PORT": "1"}, 1),
        ("torchrun --standalone train.py", SRUN, 1),
        ("torchrun --nproc-per-node 2 train.py --num_nodes 100", {}, 1),
        ("srun torchrun --nnodes 2 train.py", {}, 1),
        ("torchrun --nnodes 2 --node-rank 1 a.py & torchrun --nnodes 2 --node-rank 0 a.py", {}, 1),
    ],
)
def test_how_many_agents_take_part(command, variables, agents):
    assert lines.agents_of(command, variables) == agents


def launch(node, port=29500):
    return f"torchrun --nnodes 2 --node-rank {node} --master-port {port} train.py"


def test_a_job_is_known_by_its_rendezvous_or_by_its_step():
    assert lines.job_of(launch(0), {}) == lines.job_of(launch(1), {})
    assert lines.job_of(launch(0), {}) != lines.job_of(launch(0, port=29501), {})
    assert lines.job_of("a", SRUN) != lines.job_of("a", SRUN | {"SLURM_STEP_ID": "1"})


def test_which_baselines_span_the_nodes(script):
    script("torchrun --nnodes $COUNT train.py", name="many.sh")
    script("num_machines: 1", name="one.yaml")
    spanning = [launch(0), "bash many.sh", "NNODES=2 python train.py"]
    alone = ["python train.py --num_nodes 100", "accelerate launch --config_file one.yaml train.py"]
    assert [line for line in spanning + alone if lines.spans_nodes(line, 2, {})] == spanning


def agent(node, port=29500, command=None, **settings):
    home = Path("scratch", f"shardcheck-{port}-{node}-{time.monotonic_ns()}").absolute()
    home.mkdir()
    comparison = Comparison(command=command or launch(node, port), **settings)
    return Agent(comparison, agents=2, home=home), home


def outcomes(*functions):
    """What each returns, or why it cannot judge."""

    def outcome(function):
        try:
            return function()
        except CannotJudge as error:
            return str(error)

    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(outcome, functions))


def concluding(node, **settings):
    """It returns the folder of the outcome that it has got."""

    def take_part():
        ours, home = agent(node, **settings)
        with ours:
            if not ours.leads:
                return ours.follow(os.environ)
            ours.conclude()
            return home

    return take_part


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(pulse, "SECONDS_BETWEEN_BEATS", 0.05)


def test_two_jobs_in_one_folder_each_follow_their_first_node():
    found = outcomes(*(concluding(node, port=port) for port in (1, 2) for node in (1, 0)))
    assert [home.name.rpartition("-")[0] for home in found] == [
        *["shardcheck-1-0"] * 2,
        *["shardcheck-2-0"] * 2,
    ]
    assert not any(Path("scratch").glob("shardcheck-job-*"))


def leave_a_card(node):
    """As an agent does that is killed while it waits."""
    dead, _ = agent(node)
    dead._make_the_place()
    pulse.Pulse(dead._place / dead._name).beat(dead._card)


def test_a_stale_card_is_no_node():
    leave_a_card(0)
    (alone,) = outcomes(concluding(1, timeout=0.5))
    assert "only 1 of 2 nodes came" in alone
    assert "TMPDIR" in alone
    first, second = outcomes(concluding(0), concluding(1))
    assert first == second
    assert first.is_dir()


def test_nodes_that_differ_are_both_told():
    for said in outcomes(concluding(0, steps=2), concluding(1, steps=3)):
        assert "differ in --steps" in said


@pytest.mark.parametrize("dying", [0, 1])
def test_no_node_gets_an_outcome_if_one_falls_silent(dying, monkeypatch):
    def die():
        ours, _ = agent(dying)
        ours.__enter__()
        ours._has_left.set()
        ours._beating.join()
        monkeypatch.setattr(pulse, "SILENT_SECONDS", 0.3)

    _, said = outcomes(die, concluding(1 - dying))
    assert f"node {dying} " in said
    assert "has died" in said


def test_a_line_that_fails_on_another_node_ends_the_run_with_its_output(monkeypatch):
    # It would end the other children of this process too.
    monkeypatch.setattr("harness.scripts.launching.kill_descendants", lambda spared=None: None)

    def lead():
        ours, home = agent(0, command="sleep 600 # --node-rank 0")
        with ours:
            launcher = Launcher(home, os.environ, timeout=300)
            launcher.run("sleep 600 # --node-rank 0", Plan(steps=1, most_attempts=1), "the command")

    failing = concluding(1, command="echo mine > file; cat file; exit 3 # --node-rank 1")
    for said in outcomes(lead, failing):
        assert "failed with exit status 3. Its last lines:\n  | mine" in said
    assert not Path("file").exists()


def test_equal_process_ids_on_two_nodes_are_kept_apart(tmp_path):
    class OptimizerStepped(log.Event, frozen=True):
        step: int

    folders = [RunFolder(tmp_path / "run", node) for node in ("", "node-b")]
    folders[0].create(Plan(steps=1, most_attempts=1))
    for rank, folder in enumerate(folders):
        log.LogWriter(folder.log, folder.node).append(OptimizerStepped(rank, step=1))
    assert [list(folder.ranks_by_process().values()) for folder in folders] == [[0], [1]]
    assert folders[0].stack_file(7) != folders[1].stack_file(7)


def test_a_frame_whose_bytes_have_yet_to_arrive_is_read_later(tmp_path):
    events = [log.Stopped(rank, 2, 1, "train.py") for rank in (0, 1)]
    log.LogWriter(tmp_path).append(*events)
    (file,) = tmp_path.glob("*.events")
    whole, size = file.read_bytes(), len(log.encode(events[1]))
    reader, seen = log.LogReader(tmp_path), []
    for missing in (size + 8, size, 0):
        file.write_bytes(whole[: len(whole) - missing] + bytes(missing))
        seen.append([entry.summary.rank for entry in reader.read_new()])
    assert seen == [[0], [], [1]]
