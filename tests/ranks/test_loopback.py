"""However ranks meet, they listen on loopback only."""

import time

import psutil
import pytest
import torch
import torch.distributed as dist

from harness import free_port, launch, spawn
from harness.ranks import run_on_ranks, settings


@pytest.fixture(autouse=True)
def cpu_ranks():
    with settings.overridden(backend="gloo", timeout=120):
        yield


def sum_and_addresses(*_):
    count = torch.ones(1)
    dist.all_reduce(count)
    sockets = psutil.Process().net_connections()
    return count.item(), {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


ON_LOOPBACK = [(2, {"127.0.0.1"})] * 2


def test_warm_ranks():
    assert run_on_ranks(sum_and_addresses, world_size=2, fresh=True) == ON_LOOPBACK


def join(rank, world_size, port, how):
    place = {"rank": rank, "world_size": world_size}
    if how == "launch":
        launch(rank, world_size, port)
    elif how == "store":
        store = dist.TCPStore("localhost", port, world_size, rank == 0)
        dist.init_process_group("gloo", store=store, **place)
    else:
        dist.init_process_group("gloo", init_method=how.format(port), **place)
    return sum_and_addresses()


@pytest.mark.parametrize(
    "how", ["launch", "store", "tcp://127.0.0.1:{}", "tcp://localhost:{}", "env://"]
)
def test_spawned_ranks_join_however_they_like(how):
    assert spawn(join, 2, how=how) == ON_LOOPBACK


def join_twice(rank, world_size, port, how, second_port, left):
    join(rank, world_size, port, how)
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        left.touch()
    while not left.exists():  # or, in plain torch too, it may reach the store that is closing
        time.sleep(0.01)
    return join(rank, world_size, second_port or port, how)


@pytest.mark.parametrize("how", ["launch", "tcp://127.0.0.1:{}"])
@pytest.mark.parametrize("moves", [False, True])
def test_a_second_group(tmp_path, how, moves):
    again = {"second_port": moves and free_port(), "left": tmp_path / "left"}
    assert spawn(join_twice, 2, how=how, **again) == ON_LOOPBACK


def join_beside_a_store(rank, world_size, port):
    _store = next(dist.rendezvous("env://"))
    return join(rank, world_size, port, "env://")


def test_two_stores_share_a_port():
    assert spawn(join_beside_a_store, 2) == ON_LOOPBACK
