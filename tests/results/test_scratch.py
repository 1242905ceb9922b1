"""A full disk and SIGTERM, while a case runs."""

import errno
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.case import Case
from harness.cli.main import main
from harness.engines.torch.drivers.ddp import DDP
from harness.judge.verdict import CannotJudge
from harness.ranks import NotEnoughDevices
from harness.results.store import read_results
from harness.run import runner, scratch
from harness.run.scratch import scratch_folder

CASE = Case(model="simple_net", engine="ddp", check="checkpoint")
CHECK = ["check", "simple_net", "--engine", "ddp", "--check", "checkpoint", "--world-size", "1"]
TERMINATED = """
import os, signal
from harness.case import Case
from harness.run.scratch import scratch_folder

with scratch_folder(Case(model="simple_net", engine="ddp")) as folder:
    print(folder, flush=True)
    os.kill(os.getpid(), signal.SIGTERM)
    signal.pause()
"""


class FindsNoRoom(DDP):
    def save(self, folder):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_tmpdir_is_not_stored_as_the_engines_crash(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "engine_class", lambda _: FindsNoRoom)
    assert main([*CHECK, "--results", str(tmp_path)]) == 125
    (record,) = read_results(tmp_path)
    assert (record.outcome.value, "TMPDIR" in record.message) == ("cannot judge", True)


def test_a_crash_that_names_no_cause_is_the_engines_only_if_there_is_room():
    def crash(most_bytes):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        try:
            with scratch_folder(CASE):
                resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
                raise RuntimeError("unexpected pos 64 vs 0")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.raises(RuntimeError, match="unexpected pos"):
        crash(2**30)
    with pytest.raises(CannotJudge, match="a disk is full"):
        crash(1000)


def test_check_says_in_a_line_that_its_result_finds_no_room(tmp_path, monkeypatch, capsys):
    write_text = Path.write_text
    monkeypatch.setattr(Path, "write_text", lambda *_, **__: write_text(Path("/dev/full"), "x"))
    assert main([*CHECK, "--results", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("cannot be written: No space left on device")


def test_sigterm_leaves_no_scratch_folder():
    command = [sys.executable, "-c", TERMINATED]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert not Path(done.stdout.strip()).exists()
    assert done.returncode == -signal.SIGINT


@pytest.mark.parametrize(("name", "mode"), [("shardcheck-open", 0o777), ("downloads", 0o700)])
def test_a_folder_that_others_could_fill_is_not_taken_from_a_node(
    name, mode, tmp_path, monkeypatch
):
    (folder := tmp_path / name).mkdir()
    folder.chmod(mode)
    forged = iter([[str(folder)], [True]])
    monkeypatch.setattr(type(scratch.nodes), "gather", lambda self, value: next(forged))
    with pytest.raises(NotEnoughDevices, match="all nodes share"), scratch_folder(CASE):
        pytest.fail("the folder was taken")
