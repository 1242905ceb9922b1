"""Leases, between real processes, over a stated list of devices."""

import os
import stat
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from harness import notes, spawn
from harness.ranks import RanksError, leases, run_on_ranks, settings
from harness.ranks.leases import lease

DEVICES = ["a", "b", "c", "d"]
HOLDER = """
import sys
from harness.ranks.leases import lease
print("asking", flush=True)
with lease(sys.argv[1].split(","), int(sys.argv[2])) as held:
    print(*held, flush=True)
    sys.stdin.read()
"""
WORKER = """
import os, random, sys, time
from harness.ranks.leases import lease
draw = random.Random(sys.argv[1])
for _ in range(15):
    count = draw.randint(1, 4)
    with lease(draw.sample("abcd", 4), count) as held:
        assert len(held) == count
        for device in held:
            os.mkdir(device)  # fails if another process holds it
        time.sleep(0.005)
        for device in held:
            os.rmdir(device)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDCHECK_LEASES", str(tmp_path / "leases"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    with settings.overridden(backend="gloo", fresh=False, timeout=120):
        yield tmp_path / "leases"


@pytest.fixture
def holder():
    with ExitStack() as stack:

        def start(count, devices=DEVICES):
            command = [sys.executable, "-c", HOLDER, ",".join(devices), str(count)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            stack.callback(process.kill)
            watchdog = threading.Timer(120, process.kill)
            watchdog.start()
            stack.callback(watchdog.cancel)
            assert process.stdout.readline() == "asking\n"
            return process

        yield start


def wait_for_tickets(folder, count):
    deadline = time.monotonic() + 60
    while len(list(folder.glob("device-a+*"))) != count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_no_device_is_held_twice_and_nobody_waits_for_ever(tmp_path):
    def work(seed):
        subprocess.run([sys.executable, "-c", WORKER, seed], cwd=tmp_path, check=True, timeout=120)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, "1234"))
    assert len(list((tmp_path / "leases").iterdir())) < 4 * len(DEVICES)


def test_a_small_request_does_not_overtake_a_large_one(holder, folder):
    first = holder(1, ["b"])
    assert first.stdout.readline() == "b\n"
    large = holder(4)
    wait_for_tickets(folder, 1)
    small = holder(1)
    wait_for_tickets(folder, 2)
    first.stdin.close()
    assert large.stdout.readline() == "a b c d\n"
    large.stdin.close()
    # The large one lets go of its devices one by one, and the small one takes the first it finds.
    assert small.stdout.readline().strip() in DEVICES


def test_a_waiter_holds_up_nobody_who_wants_other_devices(holder, folder):
    assert holder(1, ["b"]).stdout.readline() == "b\n"
    holder(2, ["a", "b"])
    wait_for_tickets(folder, 1)
    assert holder(2, ["c", "d"]).stdout.readline() == "c d\n"


def test_a_crash_frees_a_lease_and_a_place_in_the_queue(holder, folder):
    holding = holder(3, ["b", "c", "d"])
    holding.stdout.readline()
    waiting = holder(4)
    wait_for_tickets(folder, 1)
    waiting.kill()
    holding.kill()
    assert holder(4).stdout.readline() == "a b c d\n"


def test_more_devices_than_there_are_is_an_error():
    with pytest.raises(ValueError, match="5 of 4"), lease(DEVICES, 5):
        pass


@pytest.mark.parametrize("left_behind", [False, True])
def test_the_folder_is_sticky(folder, left_behind):
    if left_behind:
        folder.mkdir()
        folder.chmod(0o777)
    with lease(DEVICES, 1):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o1777


@pytest.mark.parametrize("link", [os.symlink, *[os.link] * (sys.version_info >= (3, 11))])
def test_a_link_in_the_folder_does_its_target_no_harm(tmp_path, folder, link):
    target = tmp_path / "thesis"
    target.write_text("precious")
    target.chmod(0o600)
    folder.mkdir()
    link(target, folder / "guard")
    with suppress(OSError), lease(DEVICES, 1):
        pass
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("precious", 0o600)


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be two users")
NOBODY = 65534


@pytest.fixture
def public_tmp():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o1777)
        yield Path(name)


def lease_as(rank, world_size, port, user, tmp, named=""):
    with lease(DEVICES, 1):  # imports filelock, which the other user may be unable to read
        pass
    leases.DEFAULT_PARENT, os.environ["SHARDCHECK_LEASES"] = str(tmp), str(named)
    os.setuid(user)
    try:
        with lease(DEVICES, 1) as held:
            return held
    except RanksError as error:
        return str(error)


@needs_root
def test_a_user_leases_among_the_files_of_another(public_tmp):
    for user in (0, NOBODY):
        assert spawn(lease_as, user=user, tmp=public_tmp) == [("a",)]
    tickets = public_tmp.glob("shardcheck-leases/device-a+*")
    assert {ticket.stat().st_uid for ticket in tickets} == {0, NOBODY}


@needs_root
def test_an_open_folder_that_cannot_be_mended_serves_only_if_it_is_named(public_tmp):
    (folder := public_tmp / "shardcheck-leases").mkdir()
    folder.chmod(0o777)
    assert f"chmod +t {folder}" in spawn(lease_as, user=NOBODY, tmp=public_tmp)[0]
    assert spawn(lease_as, user=NOBODY, tmp=public_tmp, named=folder) == [("a",)]


@needs_root
def test_another_users_link_is_not_taken_for_the_folder(tmp_path, folder):
    folder.symlink_to(tmp_path)
    os.lchown(folder, NOBODY, NOBODY)
    with pytest.raises(RanksError, match="another user's link"), lease(DEVICES, 1):
        pass


def seen(*_, **__):
    names = ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "NCCL_HOSTID")
    return (*map(os.environ.get, names), os.getpid())


def test_ranks_see_their_lease_and_hold_none_while_idle(holder, monkeypatch):
    monkeypatch.setenv("SHARDCHECK_DEVICES", "a,b,c,d")
    other = holder(1)
    assert other.stdout.readline() == "a\n"
    first = run_on_ranks(seen, world_size=2)
    assert [each[:3] for each in first] == [("b,c", "0", None), ("b,c", "1", None)]
    other.stdin.close()
    other.wait()
    assert run_on_ranks(seen, world_size=2) == first

    assert holder(2, ["b", "c"]).stdout.readline() == "b c\n"
    assert [each[0] for each in run_on_ranks(seen, world_size=2)] == ["a,d"] * 2
    assert [each[0] for each in spawn(seen, 1)] == ["a"]


def test_ranks_share_too_few_devices_as_if_each_had_a_host(monkeypatch):
    monkeypatch.setenv("SHARDCHECK_DEVICES", "a,b")
    notes.take()
    devices, local_ranks, hosts, _ = zip(*run_on_ranks(seen, world_size=3), strict=True)
    assert (devices, local_ranks, len(set(hosts))) == (("a", "b", "a"), ("0",) * 3, 3)
    assert ("shared_gpus", "") in notes.take()
