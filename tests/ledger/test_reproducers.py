"""The reproducers' three statuses, and each reproducer as one file."""

import ast
import os
import subprocess
import sys

import pytest

from harness.bisect.measuring import REPRODUCERS
from harness.bisect.reproducing import needs_gpu, runner
from harness.cli.bugs import _one_file
from harness.cli.main import main
from harness.ledger.files import built_in_files, read_ledgers
from harness.ledger.releases import Seen

BUGS = {bug.reproducer: bug for bug in read_ledgers(built_in_files()) if bug.reproducer}
SCRIPTS = sorted(path for path in REPRODUCERS.glob("*.py") if "__main__" in path.read_text())
CRASH, SILENT = "ddp_static_graph_no_sync.py", "fsdp_hybrid_never_reduced.py"


@pytest.fixture(scope="module")
def run():
    with runner(["torch._dynamo", "torch.distributed.fsdp"]) as run:
        yield run


@pytest.fixture
def changed(tmp_path):
    def write(name, old, new):
        text = _one_file(BUGS[name])
        assert old in text
        (path := tmp_path / name).write_text(text.replace(old, new))
        return path

    return write


@pytest.mark.parametrize("name", [CRASH, SILENT, "fsdp2_reentrant_twice.py"])
def test_a_bug_gives_1_and_says_what_was_expected(run, name):
    outcome = run(REPRODUCERS / name)
    assert (outcome.status, outcome.seen) == (1, Seen.BUG), outcome.output
    assert "expected" in outcome.gist
    assert "got" in outcome.gist


@pytest.mark.parametrize(
    ("name", "old", "new", "status"),
    [
        (CRASH, "static_graph=True", "static_graph=False", 0),
        (SILENT, "1.0 + 2 * rank", "4.0", 0),
        (CRASH, "static_graph=True", "renamed=True", 125),
        (CRASH, ".sum().backward", ".detach().backward", 125),
        (CRASH, "import DistributedDataParallel", "import Renamed", 125),
        (SILENT, "    gradient = next", "    rank and os._exit(1)\n    gradient = moved", 125),
    ],
)
def test_no_bug_gives_0_and_any_other_failure_125(run, changed, name, old, new, status):
    outcome = run(changed(name, old, new))
    assert outcome.status == status, outcome.output
    assert outcome.seen is (Seen.UNKNOWN if status else Seen.NO_BUG)


@pytest.mark.parametrize(("inside", "status"), [("nap", 1), ("elsewhere", 125)])
def test_a_hang_counts_only_in_its_own_place(run, tmp_path, inside, status):
    (script := tmp_path / "hang.py").write_text(f"""
import sys, time
sys.path.append({str(REPRODUCERS)!r})
import launching, torch_ranks, verdict
launching.HUNG_AFTER_SECONDS, launching.TIMEOUT_SECONDS = 1, {60 if status == 1 else 2.5}
def nap(): time.sleep(100)
verdict.conclude(torch_ranks.run(lambda *_: launching.hangs(nap, {inside!r}), 1))
""")
    assert run(script).status == status


def test_a_status_of_1_without_a_verdict_is_no_bug(run, changed):
    outcome = run(changed(CRASH, "    conclude(run(", "    sys.exit(1)\n    conclude(run("))
    assert (outcome.status, outcome.seen) == (1, Seen.UNKNOWN)


def test_every_reproducer_ends_in_a_verdict_and_has_no_other_way_out():
    assert {REPRODUCERS / name for name in BUGS} <= set(SCRIPTS)
    for script in SCRIPTS:
        text = script.read_text()
        assert ast.unparse(ast.parse(text).body[-1].body[-1]).startswith("conclude("), script
        assert "exit(" not in text, script
        assert "except Exception" not in text, script


def test_every_reproducer_gives_125_where_torch_does_not_import(tmp_path):
    for library in ("torch", "lightning", "accelerate", "transformers", "deepspeed", "megatron"):
        (tmp_path / f"{library}.py").write_text("raise ImportError('broken')")
    with runner(["multiprocessing.connection", "unittest.mock", "pkgutil"], [tmp_path]) as run:
        assert {path.name: s for path in SCRIPTS if (s := run(path).status) != 125} == {}


def test_every_reproducer_makes_one_file_that_lacks_no_name(tmp_path):
    helpers = {path.stem for path in REPRODUCERS.glob("*.py")}
    for name, bug in BUGS.items():
        (tmp_path / name).write_text(text := _one_file(bug))
        compile(text, name, "exec")
        taken = {n.module for n in ast.walk(ast.parse(text)) if isinstance(n, ast.ImportFrom)}
        assert not taken & helpers, name
    check = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F821,F811", tmp_path]
    done = subprocess.run(check, capture_output=True, text=True, cwd=tmp_path, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", [CRASH, "deepspeed_unscaled_loss.py"])
def test_the_printed_script_runs_by_itself(name, tmp_path, capsys):
    assert main(["bugs", "--script", BUGS[name].id]) == 0
    (script := tmp_path / "alone.py").write_text(capsys.readouterr().out)
    done = subprocess.run(
        [sys.executable, script],
        env=os.environ | {"PYTHONPATH": ""},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "verdict: bug"), done.stderr


def test_a_need_for_a_gpu_is_found_in_a_helper_too():
    names = [CRASH, "gemini_margin_leaves_gradients.py", "megatron_fsdp_fp16.py"]
    assert [needs_gpu(REPRODUCERS / name) for name in names] == [False, True, True]
