"""What a call on ranks gives and inherits, and when its ranks are reused."""

import os
import random
import socket
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessRaisedException

from harness import spawn
from harness.ranks import (
    CannotPickle,
    NotEnoughDevices,
    PreloadFailed,
    RanksError,
    prestart,
    run_on_ranks,
    settings,
)
from harness.ranks.devices import choose_backend
from harness.ranks.pools import MAX_WARM_GROUPS

HOARD = []


@pytest.fixture(autouse=True)
def warm_cpu_ranks():
    with settings.overridden(backend="gloo", fresh=False, timeout=120):
        yield


def summed(dist_env, scale):
    total = torch.tensor([float(dist_env.rank)])
    dist.all_reduce(total)
    return dist_env.rank, total * scale


def pid(dist_env):
    return os.getpid()


def test_values_come_back_by_rank():
    results = run_on_ranks(summed, torch.tensor(2), world_size=3)
    assert [(rank, total.item()) for rank, total in results] == [(0, 6), (1, 6), (2, 6)]


def echo(dist_env, value):
    return value


def test_values_larger_than_a_socket_buffer():
    large = torch.arange(2_000_000)
    assert all(torch.equal(each, large) for each in run_on_ranks(echo, large, world_size=2))


def test_ranks_stay_warm_within_a_pool_only():
    first = run_on_ranks(pid, world_size=1)
    assert run_on_ranks(pid, world_size=1, pool="other") != first
    assert run_on_ranks(pid, world_size=1, fresh=True) != first
    assert run_on_ranks(pid, world_size=1) == first


def test_the_least_recently_used_ranks_are_stopped():
    pids = [run_on_ranks(pid, world_size=1, pool=f"p{n}")[0] for n in range(MAX_WARM_GROUPS + 1)]
    assert [os.path.exists(f"/proc/{each}") for each in pids] == [False] + [True] * MAX_WARM_GROUPS


def destroy_group(dist_env):
    dist.destroy_process_group()


def hoard_memory(dist_env):
    HOARD.append(b"x" * 2**26)


def hoard_descriptors(dist_env):
    HOARD.extend(os.dup(1) for _ in range(500))


@pytest.mark.parametrize("spoil", [destroy_group, hoard_memory, hoard_descriptors])
def test_spoiled_ranks_are_replaced(spoil):
    before = run_on_ranks(pid, world_size=1)
    with settings.overridden(growth_limit=2**25):
        run_on_ranks(spoil, world_size=1)
    assert run_on_ranks(pid, world_size=1) != before


def use_kept_subgroup(dist_env):
    if not HOARD:
        HOARD.append(dist.new_group([0, 1]))
    dist.barrier(HOARD[0])
    return os.getpid()


def test_subgroups_outlive_their_call():
    first, second = (run_on_ranks(use_kept_subgroup, world_size=2, pool="sub") for _ in range(2))
    assert first == second


def observe_and_disturb(dist_env):
    seen = {
        "pid": os.getpid(),
        "random": (random.random(), torch.rand(1).item()),
        "flags": (
            torch.get_default_dtype(),
            torch.get_default_device().type,
            torch.is_grad_enabled(),
            torch.are_deterministic_algorithms_enabled(),
            torch.get_num_threads(),
        ),
        "leaked": os.environ.get("LEAKED"),
        "inherited": (os.environ.get("INHERITED"), os.getcwd(), sys.path[0]),
    }
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_grad_enabled(False)
    torch.set_deterministic_debug_mode("error")
    torch.set_num_threads(2)
    os.environ["LEAKED"] = "1"
    return seen


def test_each_call_starts_from_the_parent_as_it_is_now(monkeypatch, tmp_path):
    first = run_on_ranks(observe_and_disturb, world_size=2)
    monkeypatch.setenv("INHERITED", "new")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    second = run_on_ranks(observe_and_disturb, world_size=2)
    assert first[0]["flags"] == (torch.float32, "cpu", True, False, 1)
    assert first[0]["random"] != first[1]["random"]
    assert second[0] == {**first[0], "inherited": ("new", str(tmp_path), str(tmp_path))}


def chatter(dist_env):
    print("no newline", end="")
    os.write(2, b"from C \xff\n")


def test_output_is_labelled(capsys):
    run_on_ranks(chatter, world_size=2)
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == ["[rank 0] no newline", "[rank 1] no newline"]
    assert "[rank 1] from C" in err


def make_lock(dist_env):
    return threading.Lock()


def test_what_cannot_be_pickled_is_named():
    with pytest.raises(CannotPickle, match=r"<lambda>.*top level"):
        run_on_ranks(lambda dist_env: None, world_size=1)
    with pytest.raises(CannotPickle, match="argument 'lock'"):
        spawn(echo, lock=threading.Lock())
    with pytest.raises(CannotPickle, match="rank 0 returned a lock"):
        run_on_ranks(make_lock, world_size=1)


@pytest.mark.parametrize("size", [0, -1, 1.5, True])
def test_a_bad_world_size_is_refused(size):
    with pytest.raises(ValueError, match="positive integer"):
        spawn(pid, size)


def try_to_take_port(rank, world_size, port):
    with socket.socket() as intruder:
        intruder.bind(("127.0.0.1", port))


def test_the_port_is_held_before_anyone_listens():
    with pytest.raises(ProcessRaisedException, match="Address already in use"):
        spawn(try_to_take_port)


def without_wraps(func):
    def wrapper(rank, **kwargs):
        return func(rank, **kwargs) + 1

    return wrapper


@without_wraps
def decorated(rank, world_size, port):
    return rank


def test_a_function_whose_decorator_hides_its_name():
    assert spawn(decorated) == [1]


def importer(dist_env, module):
    return os.getpid() == sys.modules[module].PID, os.environ.get("SET_BY_IMPORT")


def test_preloading(tmp_path, monkeypatch):
    plain = "import os\nPID = os.getpid()\nos.environ['SET_BY_IMPORT'] = 'kept'\n"
    thread = "import threading\nthreading.Thread(target=threading.Event().wait, daemon=1).start()"
    sources = {"harmless": plain, "threaded": plain + thread, "broken": "1 / 0"}
    monkeypatch.syspath_prepend(tmp_path)
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
        prestart([name])

    for name, imported_after_fork in (("harmless", False), ("threaded", True)):
        seen = run_on_ranks(importer, name, world_size=1, preload=[name])
        assert seen == [(imported_after_fork, "kept")]
    for _ in range(2):
        with pytest.raises(PreloadFailed, match=r"(?s)'broken'.*broken.py.*ZeroDivisionError"):
            run_on_ranks(pid, world_size=1, preload=["broken"])


def importing_processes(dist_env, modules):
    return [sys.modules[module].PID for module in modules] + [os.getpid()]


def test_servers_that_fork_from_one_another_can_be_asked_for_at_once():
    modules = ["colorsys", "netrc", "wave"]
    prestart(modules[:1])
    prestart(modules[:2])
    assert run_on_ranks(pid, world_size=1, preload=modules) != [os.getpid()]


def test_a_longer_preload_imports_only_the_rest(tmp_path, monkeypatch):
    plain = "import os\nPID = os.getpid()\n"
    thread = "import threading\nthreading.Thread(target=threading.Event().wait, daemon=1).start()"
    sources = {"common": plain, "one": plain, "other": plain, "unsafe": plain + thread}
    for name, source in (sources | {"faulty": "1 / 0"}).items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def importers(*modules):
        return run_on_ranks(importing_processes, modules, world_size=1, preload=modules)[0]

    prestart(["common"])
    first, second = importers("common", "one"), importers("common", "other")
    assert first[0] == second[0]
    assert len({*first, *second}) == 5
    _, unsafe, rank = importers("common", "unsafe")
    assert unsafe == rank
    for modules in (["common", "faulty"], ["common", "faulty", "one"]):
        with pytest.raises(PreloadFailed, match="ZeroDivisionError"):
            importers(*modules)


@pytest.mark.parametrize(
    ("wanted", "gpus", "chosen"), [("auto", 0, "gloo"), ("auto", 2, "nccl"), ("gloo", 1, "gloo")]
)
def test_the_backend_follows_the_devices(wanted, gpus, chosen):
    assert choose_backend(wanted, 2, gpus) == chosen


def test_too_few_gpus_never_falls_back_to_the_cpu():
    with pytest.raises(NotEnoughDevices, match="needs 2 GPUs"):
        choose_backend("auto", 2, 1)
    with pytest.raises(RanksError, match="needs a GPU"):
        choose_backend("nccl", 2, 0)
