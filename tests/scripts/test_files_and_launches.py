"""The user's files stay as they are, and each launch of a command is reached."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import harness
from harness.case import UsageError
from harness.judge.verdict import CannotJudge, Outcome
from harness.scripts import hangs
from harness.scripts.command import _looks_like_a_training
from harness.scripts.comparison import Comparison
from harness.scripts.failures import explained, last_lines
from harness.scripts.folder import Plan
from harness.scripts.launching import Launcher


def files():
    found = (path for path in Path().rglob("*") if path.is_file() and "scratch" not in path.parts)
    return {str(path): path.read_bytes() for path in found}


def test_a_script_that_resumes_by_itself_and_rotates_its_checkpoints(switches):
    subprocess.run(
        [sys.executable, "train.py", "save", "extras", "steps=4"], check=True, timeout=300
    )
    before = files()
    result = switches("save resume extras", "ranks=2", steps=5, keep=Path("kept"))
    assert result.verdict.outcome is Outcome.AGREES, str(result)
    kept = {name: content for name, content in files().items() if name.startswith("kept/")}
    assert files() == before | kept
    assert {"kept/out/step-006.pt", "kept/out/step-008.pt"} <= kept.keys()
    assert torch.load("kept/out/step-008.pt")["step"] == 8

    assert "agrees with its baseline (it ran DDP on 2 ranks)" in result.headline
    assert "would have caught: any error above 0.000" in str(result)
    unjudged = str(result).partition("not judged: ")[2].splitlines()[0]
    for name in (
        "saved files (out/step-006.pt, out/step-008.pt)",
        "evaluation",
        "buffers (passes)",
        "moving averages",
        "dropout",
        "an epoch's end, which was never reached",
    ):
        assert name in unjudged


def test_a_folder_to_keep_files_in_must_not_hold_any():
    Path("mine").mkdir()
    Path("mine/file").touch()
    with pytest.raises(UsageError, match="new or empty"):
        Comparison(command="true", keep=Path("mine"))


def test_an_optimizers_module_that_writes_as_it_is_imported_changes_no_file(script):
    script(
        """
        import torch
        open("log", "w").close()
        class Plain(torch.optim.Optimizer):
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    weight.data -= 0.1 * weight.grad
        """,
        "mine.py",
    )
    script("""
        import torch, mine
        model = torch.nn.Linear(3, 2)
        optimizer = mine.Plain(model.parameters(), {})
        model(torch.ones(1, 3)).sum().backward()
        optimizer.step()
    """)
    Path("log").write_text("precious")
    before = files()
    result = harness.compare("python train.py", baseline="none")
    assert files() == before
    assert "of the update's norm" in result.verdict.caught
    assert "evaluation" not in str(result)
    assert "moving averages" not in str(result)


def test_a_resume_after_more_steps_than_were_asked_for_is_judged(switches):
    launches = "save steps=6", "resume load-nothing"
    result = switches("", *launches, baseline=None, steps=2)
    finding = result.verdict.findings[0]
    assert (finding.quantity, finding.step) == ("weights", 7)
    assert "nothing was loaded" in finding.cause


@pytest.mark.usefixtures("switches")
def test_a_resume_that_waits_for_a_checkpoint_is_reached():
    Path("run.sh").write_text(
        "python train.py save steps=4\n"
        "if [ -e out/step-004.pt ]; then python train.py resume load-half; fi\n"
    )
    with pytest.raises(harness.Divergence, match=r"weights at step 5 \(resuming\)"):
        harness.compare("sh run.sh", baseline="none", steps=2)


@pytest.mark.parametrize(
    ("name", "code", "trains"),
    [("resume.py", "", True), ("second.py", "loss.backward()", True), ("score.py", "", False)],
)
def test_a_later_script_that_trains_must_be_reached(script, name, code, trains):
    script(code, name)
    assert _looks_like_a_training(name) == trains


@pytest.mark.usefixtures("switches")
def test_kept_files_are_hidden_from_the_baseline():
    harness.compare("python train.py save", "test ! -e new && python train.py", 3, keep="new")
    assert Path("new/out/step-002.pt").exists()


def test_a_resume_from_an_earlier_step_on_fewer_ranks_agrees(switches):
    result = switches("steps=4", "save ranks=2", "resume=0", steps=10)
    assert result.verdict.outcome is Outcome.AGREES, str(result)
    assert "(it ran DDP on 2 ranks, then plain torch on 1 rank)" in result.headline


def test_what_follows_a_stopped_launch_is_not_run(switches):
    Path("run.sh").write_text("set -e\npython train.py | cat\ntouch cache/uploaded\n")
    result = harness.compare("sh run.sh", baseline="none", steps=2)
    assert result.steps == 2
    assert not Path("cache/uploaded").exists()


def test_an_engine_that_was_asked_for_and_never_ran(switches):
    verdict = switches("--strategy=fsdp2", baseline=None, steps=2).verdict
    assert verdict.outcome is Outcome.CANNOT_JUDGE
    assert "but plain torch ran" in verdict.doubts[0]
    assert "--backend emulated" in verdict.doubts[0]


def test_a_hung_rank_is_named_with_its_stack(switches, tmp_path, monkeypatch):
    monkeypatch.setattr(hangs, "HANG_SECONDS", 3)
    # It would end the other children of this process too.
    monkeypatch.setattr("harness.scripts.launching.kill_descendants", lambda spared=None: None)
    (home := tmp_path / "scratch" / "home").mkdir()
    launcher = Launcher(home, os.environ, timeout=300)
    with pytest.raises(CannotJudge, match="hung after 2 steps") as raised:
        launcher.run("python train.py ranks=2 hang", Plan(steps=9, most_attempts=9), "the command")
    waiting, hung = str(raised.value).split("rank 0 is at")[1].split("rank 1 is at")
    lines = Path("train.py").read_text().splitlines()
    assert "in backward" in waiting
    assert f'train.py", line {lines.index("            time.sleep(3600)") + 1} in train' in hung


def test_a_python_without_our_dependencies_is_told_what_it_lacks(script):
    script("import sys; sys.modules['msgspec'] = None; import torch")
    with pytest.raises(CannotJudge, match="its Python lacks msgspec"):
        harness.compare("python train.py")


def test_a_full_disk_is_named():
    with pytest.raises(CannotJudge, match="the disk is full") as raised:
        harness.compare("head -c 1 /dev/zero > /dev/full")
    assert "exit status" not in str(raised.value)
    assert "the disk is full" in explained(OSError(28, "No space left on device"), "it failed")


def test_a_step_in_a_cuda_graph_is_refused_without_a_traceback(script):
    script("""
        import torch
        model = torch.nn.Linear(3, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: True
        model(torch.ones(1, 3))
    """)
    with pytest.raises(CannotJudge, match="CUDA graph") as raised:
        harness.compare("python train.py")
    assert "Traceback" not in str(raised.value)


def test_emulated_gpus_are_not_advised_to_those_who_use_them():
    assert "--backend emulated" in last_lines("No CUDA GPUs are available", is_emulated=False)
    assert "--backend emulated" not in last_lines("No CUDA GPUs are available", is_emulated=True)
