import torch

from harness.collectives import delivery, messages
from harness.collectives.joining import join_on
from harness.judge.holders import Holders, Spread
from harness.judge.slices import Region
from harness.ranks import run_on_ranks


def tensor_for(sender, receiver):
    elements = messages.LATER_ROUND_BYTES // 2 + 3 if (sender, receiver) == (1, 2) else sender
    return (torch.arange(elements) + receiver).bfloat16()


def exchange_uneven_messages(env):
    received = messages.exchange([{"to": to, "": tensor_for(env.rank, to)} for to in range(3)])
    return [
        message["to"] == env.rank and torch.equal(message[""], tensor_for(sender, env.rank))
        for sender, message in enumerate(received)
    ]


def test_messages_of_any_size_arrive_whole():
    assert run_on_ranks(exchange_uneven_messages, world_size=3, timeout=120) == [[True] * 3] * 3


def halves(rank):
    """Ranks 0 and 1 are one replica, and 2 and 3 another."""
    return Holders(rank, [{"w": Region.whole((2, 2)).part(2 * (r % 2), 2)} for r in range(4)])


def join_replicas(env):
    spread = Spread(halves(env.rank), {"w": torch.full((2,), float(env.rank))})
    return {name: whole.tolist() for name, whole in join_on([0, 3], spread)}


def test_a_rank_joins_its_own_replica():
    joined = run_on_ranks(join_replicas, world_size=4, timeout=120)
    assert joined == [{"w": [[0, 0], [1, 1]]}, {}, {}, {"w": [[2, 2], [3, 3]]}]


def deliver_in_uneven_rounds(env):
    arrived, usual = [], delivery.WAITING_ELEMENTS
    receivers = {"": lambda name, values: arrived.append(values)}
    post = delivery.Delivery(halves(env.rank), receivers, eager=True)
    delivery.WAITING_ELEMENTS = 1
    for _ in range(env.rank):
        post.put("", "w", torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    delivery.WAITING_ELEMENTS = usual
    post.settle()
    return sum(arrived, torch.zeros(2)).tolist()


def test_ranks_that_make_unequally_many_tensors_deliver_all_to_the_first_holders():
    sums = run_on_ranks(deliver_in_uneven_rounds, world_size=4, timeout=120)
    assert sums == [[6, 12], [18, 24], [0, 0], [0, 0]]
