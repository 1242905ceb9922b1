"""`compare` with one agent on each of two machines, which are namespaces of this one."""

import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pytest

import harness
from suites.machines import ADDRESSES, Machine, two_machines, wait_until_there_is, why_impossible

ROOT = Path(harness.__file__).parents[1]
TRAIN = f"{ROOT}/examples/train.py"
ONE_PROCESS = f"python {TRAIN} --batch 16"
SECONDS = 600

LineOf = Callable[[int], str]  # a node's line, by its rank
Start = Callable[..., list[subprocess.Popen[str]]]

pytestmark = pytest.mark.dist


def launch(node: int, flags: str) -> str:
    return (
        f"torchrun --nnodes 2 --node-rank {node} --master-addr {ADDRESSES[0]} --master-port 29500 "
        f"--nproc-per-node 1 {TRAIN} {flags}"
    )


@pytest.fixture
def machines() -> Iterator[list[Machine]]:
    if why := why_impossible():
        pytest.skip(why)
    with two_machines() as made:
        yield made


@pytest.fixture
def shared(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "shared").mkdir()
    return tmp_path / "shared"


@pytest.fixture
def start(machines: list[Machine], shared: Path) -> Start:
    """Starts both agents."""

    def both(
        command: LineOf,
        baseline: LineOf | None = lambda node: ONE_PROCESS,
        flags: Sequence[str] = (),
    ) -> list[subprocess.Popen[str]]:
        agents = []
        for node, machine in enumerate(machines):
            words = [sys.executable, "-m", "harness", "compare", "--steps", "2", *flags]
            if baseline:
                words += ["--baseline", baseline(node)]
            words += ["--", command(node)]
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            agents.append(machine.start(words, {"TMPDIR": str(shared)}, **output))
        return agents

    return both


def ended(agent: subprocess.Popen[str]) -> tuple[int, str]:
    output, _ = agent.communicate(timeout=SECONDS)
    return agent.returncode, output


@pytest.mark.parametrize(
    ("flags", "status", "words"), [("--fixed", 0, "agrees"), ("", 1, "4.00 times the baseline's")]
)
def test_both_give_one_verdict(
    start: Start, machines: list[Machine], shared: Path, flags: str, status: int, words: str
) -> None:
    def command(node: int) -> str:
        return f"echo {node} > wrote-{node}; {launch(node, f'--batch 2 --accumulate 4 {flags}')}"

    for agent in start(command, flags=["--keep", "kept"]):
        found, output = ended(agent)
        assert found == status, output
        assert words in output
        assert "DDP on 2 ranks" in output
    assert sorted(path.name for path in Path().iterdir()) == ["kept", "shared"]
    assert sorted(path.name for path in Path("kept").iterdir()) == ["wrote-0", "wrote-1"]
    assert not any(shared.glob("shardcheck-*"))
    assert [machine.programs() for machine in machines] == [[], []]


def test_a_derived_baseline(start: Start) -> None:
    agents = start(lambda node: launch(node, "--batch 2 --accumulate 4 --fixed"), baseline=None)
    for status, output in map(ended, agents):
        assert status == 0, output
        assert "agrees with its baseline" in output


def test_a_baseline_that_spans_the_nodes(start: Start) -> None:
    agents = start(
        lambda node: launch(node, "--batch 2 --accumulate 4 --fixed"),
        baseline=lambda node: launch(node, "--batch 8"),
    )
    for status, output in map(ended, agents):
        assert status == 0, output


@pytest.mark.parametrize(
    ("dying", "once_there_is"),
    [(1, "run-1/node-*/stack-*"), (1, "run-2"), (0, "run-1/node-*/stack-*")],
    ids=["in the command", "in the baseline", "the leader"],
)
def test_a_node_that_dies(
    start: Start, machines: list[Machine], shared: Path, dying: int, once_there_is: str
) -> None:
    agents = start(lambda node: launch(node, "--batch 2 --accumulate 4 --fixed"))
    wait_until_there_is(shared, f"shardcheck-*/{once_there_is}", SECONDS)
    machines[dying].die()
    ended(agents[dying])
    status, output = ended(agents[1 - dying])
    assert status == 125, output
    assert f"{machines[dying].name}) has died" in output
    assert not any(shared.glob("shardcheck-*"))
    assert machines[1 - dying].programs() == []


def test_a_hang_shows_the_stacks_of_both_machines(start: Start) -> None:
    hanging = "    while number == 2 and os.environ['RANK'] == '1': __import__('time').sleep(9)\n"
    text = Path(TRAIN).read_text().replace("    loss = ", f"{hanging}    loss = ")
    Path("hang.py").write_text(text)
    agents = start(lambda node: launch(node, "--batch 8").replace(TRAIN, "hang.py"))
    for status, output in map(ended, agents):
        assert status == 125, output
        assert "hung after 1 steps" in output
        assert "rank 0 is at" in output
        assert "rank 1 is at" in output
