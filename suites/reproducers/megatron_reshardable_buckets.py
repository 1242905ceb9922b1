"""A fully reshardable checkpoint holds wrong masters for every bucket but the first."""

from pathlib import Path

from verdict import conclude

from megatron.core import dist_checkpointing

from megatron_training import SHARDED, Training, differs, run


def bug_shows(folder: Path) -> bool:
    trained = Training(SHARDED | {"overlap_grad_reduce": True, "bucket_size": 500})
    trained.step()
    trained.save(folder, "fully_reshardable")
    saved = dist_checkpointing.load_plain_tensors(str(folder))
    name = "embedding.word_embeddings.weight"
    # In fp32 the masters are the weights.
    right = saved[f"optimizer.state.param.{name}"].cpu() == saved[name].cpu()
    return differs("masters that equal the weights", right.sum().item(), right.numel())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
