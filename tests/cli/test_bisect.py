"""Bisects real runs of an engine whose releases and commits the tests make."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from harness.bisect.history import Invocation
from harness.bisect.trials import Trials
from harness.results.symptoms import Symptom, shows_all

ENGINE = """
from harness.engines.torch.drivers.ddp import DDP

class Mine(DDP):
    name, library, preload = "mine", "mine", ()

    def accumulate(self, micro_batches):
        super().accumulate(micro_batches)
        for parameter in self.model.parameters():
            parameter.grad *= {factor}
"""
ENTRY_POINTS = "[shardcheck.engines]\nmine = mine:Mine\n"
RIGHT, WRONG, BROKEN, DRIFTED = "1", "2", "1 / 0", "1 + 2**-22"
OTHERWISE_WRONG = "0.5"
CASE = "-- simple_net --engine mine --world-size 1"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def publish(tmp_path, monkeypatch, write_wheel, warm_start):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))

    def write(*factors):
        for number, factor in enumerate(factors, 8):
            files = {"mine/__init__.py": ENGINE.format(factor=factor)}
            files["INFO/entry_points.txt"] = ENTRY_POINTS
            write_wheel(tmp_path / "index", "mine", f"0.{number}", files)

    return write


def git(folder, *words):
    command = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    return subprocess.run([*command, *words], capture_output=True, text=True, check=True).stdout


@pytest.fixture
def commit(tmp_path, warm_start):
    repository = tmp_path / "my repo"
    (repository / "mine-1.dist-info").mkdir(parents=True)
    (repository / "mine-1.dist-info" / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (repository / "mine-1.dist-info" / "entry_points.txt").write_text(ENTRY_POINTS)
    git(repository, "init")

    def write(*factors):
        for factor in factors:
            (repository / "mine.py").write_text(ENGINE.format(factor=factor))
            git(repository, "add", ".")
            git(repository, "commit", "--allow-empty", "-m", f"Scale by {factor}")
        return repository, git(repository, "rev-list", "--reverse", "--all").split()

    return write


def test_releases_step_over_a_broken_one_and_resume_after_an_interruption(publish, shardcheck):
    publish(RIGHT, RIGHT, BROKEN, RIGHT, WRONG)
    line = f"bisect --releases mine --good 0.8 --bad 0.12 {CASE}"
    command = [sys.executable, "-m", "harness", *line.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        assert "the good end, mine 0.8: agrees" in first.stdout.readline()
        first.send_signal(signal.SIGTERM)
        assert first.wait(60) == 130

    status, output = shardcheck(line)
    assert "0.8: agrees (from before the interruption)" in output
    assert "mine 0.10: cannot be judged" in output
    assert "2.00x the truth" in output
    assert (status, output.splitlines()[-1]) == (0, "first bad: 0.12")


def test_a_culprit_that_may_be_one_that_cannot_be_judged_is_not_guessed(publish, shardcheck):
    publish(RIGHT, OTHERWISE_WRONG, BROKEN, WRONG)
    status, output = shardcheck(f"bisect --releases mine --good 0.8 --bad 0.11 {CASE}")
    assert (
        "stepped over mine 0.9, which diverges in another way:\n  gradient (training), 1/2"
        in output
    )
    assert (status, output.splitlines()[-1]) == (125, "first bad: one of 0.9, 0.10, 0.11")


@pytest.mark.parametrize(
    ("shown", "alike"),
    [
        ([("gradient", "training", "1.51x the truth"), ("loss", "training", "")], True),
        ([("gradient", "training", "-1.50x the truth")], False),
        ([("gradient", "training", "1.50x the truth: not clipped")], False),
        ([("gradient", "resumed", "1.50x the truth")], False),
        ([("update", "training", "1.50x the truth")], False),
    ],
)
def test_the_kind_of_a_divergence(shown, alike):
    sought = [Symptom("gradient", "training", "1.50x the truth")]
    assert shows_all([Symptom(*each) for each in shown], sought) == alike


@pytest.mark.usefixtures("warm_start")
def test_a_resumed_trial_still_says_whose_file_it_ran(tmp_path):
    note = ", with your checkout's net.py"
    history = SimpleNamespace(
        set_up=lambda _, words: Invocation([], words, note), mismatch=lambda *_: None
    )
    trials = Trials(
        history, ["check", "simple_net", "--engine", "ddp", "--world-size", "1"], tmp_path
    )
    first, again = trials.of("1"), trials.of("1")
    assert (first.output, again.output, again.resumed) == (note, note, True)


@pytest.mark.parametrize(
    ("ends", "problem"),
    [
        ("--good 0.8 --bad 0.9", "the good end, mine 0.8, diverges"),
        ("--good 0.9 --bad 0.10", "the bad end, mine 0.10, agrees"),
        ("--good 0.9 --bad 0.8", "must be older"),
        ("--good 0.8 --bad 0.11", "no release 0.11; the nearest are: 0.8, 0.9, 0.10"),
        ("--good 0.8 --bad newest", "two of its versions"),
    ],
)
def test_wrong_ends_are_refused(publish, shardcheck, ends, problem):
    publish(WRONG, RIGHT, RIGHT)
    status, output = shardcheck(f"bisect --releases mine {ends} {CASE}")
    assert status == 2
    assert problem in output


def test_commits_are_bisected_beside_a_checkout_that_stays_as_it_is(
    commit, shardcheck, monkeypatch
):
    repository, _ = commit()
    (repository / "picture.gif").write_text("what a partial clone leaves out")
    _, commits = commit(RIGHT, RIGHT, WRONG, WRONG)
    blob = git(repository, "rev-parse", "HEAD:picture.gif").strip()
    (repository / ".git" / "objects" / blob[:2] / blob[2:]).unlink()
    (repository / "mine.py").write_text("work in progress")
    monkeypatch.chdir(repository)

    def state():
        views = (["status"], ["diff"], ["worktree", "list"], ["show-ref", "--head"], ["reflog"])
        files = set(os.listdir(".git")) - {"packed-refs"}  # git makes it when it deletes any ref
        return [git(repository, *view) for view in views], files

    before = state()
    status, output = shardcheck(f"bisect --repo . --good HEAD~3 --bad HEAD {CASE}")
    assert (status, output.splitlines()[-1]) == (0, f"first bad: {commits[2]}")
    assert state() == before


def test_a_drift_within_bounds_is_followed_from_the_stored_result(commit, shardcheck, tmp_path):
    repository, commits = commit(RIGHT)
    check = [
        sys.executable,
        "-m",
        "harness",
        "check",
        *CASE.split()[1:],
        "--results",
        tmp_path / "r",
    ]
    subprocess.run(check, cwd=repository, check=True, timeout=300)
    repository, commits = commit(DRIFTED, DRIFTED)
    ends = f"--repo '{repository}' --good {commits[0]} --bad HEAD"
    status, output = shardcheck(f"bisect {ends} --drift {tmp_path / 'r'} {CASE}")
    assert "agrees, but has drifted" in output
    assert (status, output.splitlines()[-1]) == (0, f"first bad: {commits[1]}")
