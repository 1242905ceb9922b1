"""What happens to a user's command: how it is started, ended, stored and bisected."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import harness
from harness.cli.main import main
from harness.results.store import read_results

EXAMPLE = Path(__file__).parents[2] / "examples" / "train.py"
TRAINS = """
    import os, sys, torch
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(int(sys.argv[1])):
        (model(torch.randn(4, 3)).square().mean() * float(os.environ.get("FACTOR", 1))).backward()
        optimizer.step()
        optimizer.zero_grad()
        with open("cache/steps.txt", "a") as file:
            print(step, torch.get_rng_state().sum().item(), file=file)
"""
SLEEPS = "setsid sleep 600 & echo $! > cache/child; echo $$ > cache/shell; sleep 600"


@pytest.fixture
def shardcheck(capfd):
    def run(*words):
        return main(list(map(str, words))), "".join(capfd.readouterr())

    return run


def is_running(file):
    try:
        return psutil.Process(int(Path(file).read_text())).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_example_shows_its_bug_and_is_stored_and_reported(shardcheck):
    ranks = f"python -m suites.scripts.torchrun 2 {EXAMPLE} --batch 2 --accumulate 4"
    flags = ["--results", "stored", "--baseline", f"python {EXAMPLE}"]
    status, output = shardcheck("compare", *flags, "--", *ranks.split())
    assert status == 1
    assert "4.00 times the baseline's: not divided by the accumulation steps" in output
    (record,) = read_results(Path("stored"))
    assert (record.findings, record.case["engine"]) == (("gradient",), "DDP")
    assert max(measure.step for measure in record.measures) == 10
    assert shlex.split(record.command)[2:] == [*flags[2:], "--", *ranks.split()]
    assert shardcheck("report", "stored", "-o", "page.html")[0] == 0
    assert "not divided by the accumulation steps" in Path("page.html").read_text()
    assert not list(Path("scratch").iterdir())


def test_a_script_without_a_seed_is_ended_after_its_steps_and_keeps_its_own_start(script):
    script(TRAINS)
    Path("own").mkdir()
    script("open('cache/customised', 'a').close()", "own/sitecustomize.py")
    result = harness.compare("PYTHONPATH=own python train.py 1000", "python train.py 1000", steps=2)
    assert result.steps == 2
    assert Path("cache/customised").exists()
    assert {line[0] for line in Path("cache/steps.txt").read_text().splitlines()} == {"0"}


def test_a_compiled_function_that_holds_the_whole_step(script):
    script("""
        import os, torch
        torch.manual_seed(0)
        model = torch.nn.Linear(6, 3)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        @torch.compile(backend="eager", disable="PLAIN" in os.environ)
        def step(batch):
            (model(batch).square().mean() * (1 if "PLAIN" in os.environ else 2)).backward()
            optimizer.step()
            optimizer.zero_grad()
        for batch in torch.randn(2, 8, 6):
            step(batch)
    """)
    with pytest.raises(harness.Divergence, match=r"2.00 times the baseline's") as raised:
        harness.compare("python train.py", "PLAIN=1 python train.py")
    assert "update" not in str(raised.value)


def test_watching_draws_no_random_number(script):
    script(TRAINS.replace("    model =", "    torch.manual_seed(1)\n    model ="))
    subprocess.run([sys.executable, "train.py", "3"], check=True, timeout=300)
    harness.compare(["python", "train.py", "3"], baseline="none")
    lines = Path("cache/steps.txt").read_text().splitlines()
    assert lines[:3] == lines[3:]


def test_a_regression_is_diffed_and_the_printed_bisection_finds_its_commit(script, shardcheck):
    def commit(factor):
        script(TRAINS.replace('"FACTOR", 1', f'"FACTOR", {factor}'))
        who = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (["add", "train.py"], [*who, "commit", "-qm", f"factor {factor}"]):
            subprocess.run(["git", *words], check=True)

    subprocess.run(["git", "init", "-q"], check=True)
    words = ["--steps", 1, "--baseline", "FACTOR=1 python train.py 1", "--", "python train.py 1"]
    for factor, folder, status in ((1, "before", 0), (3, "after", 1)):
        commit(factor)
        assert shardcheck("compare", "--results", folder, *words)[0] == status
    status, output = shardcheck("diff", "before", "after")
    assert status == 1
    line = output.partition("bisect: shardcheck ")[2].splitlines()[0]
    status, output = shardcheck(*shlex.split(line))
    assert status == 0
    assert "factor 3: " in output
    assert "3.00 times the baseline's" in output


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("echo the cause; exit 3", "failed with exit status 3. Its last lines:\n  | the cause"),
        ("echo hello", "took no step"),
        ("no-such-program", "not found"),
    ],
)
def test_a_command_that_does_not_train_cannot_be_judged(shardcheck, command, reason):
    status, output = shardcheck("compare", "--results", "stored", "--", command)
    assert status == 125
    assert reason in output
    assert reason in read_results(Path("stored"))[0].message


@pytest.mark.parametrize("flags", [["--steps", 0], ["--timeout", "nan"], ["--baseline", " "]])
def test_wrong_usage_runs_nothing(shardcheck, flags):
    assert shardcheck("compare", *flags, "--", "touch", "cache/ran")[0] == 2
    assert not Path("cache/ran").exists()


def test_a_timeout_leaves_no_process(shardcheck):
    status, output = shardcheck("compare", "--timeout", 2, "--", SLEEPS)
    assert (status, "was ended after 2 s" in output) == (125, True)
    assert not any(map(is_running, ("cache/child", "cache/shell")))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interruption_leaves_no_process_and_no_recording(tmp_path, ending):
    scratch, words = (
        tmp_path / "scratch",
        [sys.executable, "-m", "harness", "compare", "--", SLEEPS],
    )
    with subprocess.Popen(
        words,
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        wait_until(lambda: Path("cache/shell").exists() and Path("cache/shell").read_text())
        (home,) = scratch.glob("shardcheck-*")
        assert home.stat().st_mode & 0o077 == 0
        process.send_signal(ending)
    wait_until(lambda: not home.exists())
    assert not any(map(is_running, ("cache/child", "cache/shell")))


def test_steps_that_would_not_fit_the_disk_are_refused(script, shardcheck):
    full = "import shutil; shutil.disk_usage = lambda _: type('Usage', (), {'free': 99})"
    script(f"    {full}{TRAINS}")
    status, output = shardcheck("compare", "--", "python", "train.py", 3)
    assert (status, "lower --steps, or set TMPDIR" in output) == (125, True)
    assert not Path("cache/steps.txt").exists()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
