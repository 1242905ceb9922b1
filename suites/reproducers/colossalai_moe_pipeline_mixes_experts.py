"""Without ZeRO, the MoE plugin's pipeline gives different experts the same gradient."""

from verdict import conclude

from colossalai_hybrid_training import batch_for, boost, tiny_mixtral, train_step
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    boosted = boost(tiny_mixtral(), ep_size=2, pp_size=2, num_microbatches=2)
    train_step(boosted, micro_batches=2)  # all ranks read the same batch
    plain = tiny_mixtral()
    plain(**batch_for(plain, 2)).loss.backward()
    held = boosted.model.unwrap().named_parameters()
    name, weight = next((name, weight) for name, weight in held if ".experts." in name)
    expected, actual = plain.get_parameter(name).grad, weight.grad.cpu()
    error = ((actual - expected).norm() / expected.norm()).item()
    print(f"rank {rank}, {name}: expected the plain model's gradient, actual off by {error:.1%}")
    return error > 0.05


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=4))
