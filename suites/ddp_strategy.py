"""A DDP training strategy over ColossalAI's Booster, as a training framework would write one."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class DDPStrategy:
    def __init__(self, seed: int) -> None:
        """Joins the ranks that torchrun's variables describe."""
        import colossalai
        from colossalai.booster import Booster
        from colossalai.booster.plugin import TorchDDPPlugin

        colossalai.launch_from_torch(seed=seed, verbose=False)
        self._booster = Booster(plugin=TorchDDPPlugin())

    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> tuple[Any, Any]:
        return self._booster.boost(model, optimizer)[:2]

    def loader(self, dataset: Any, batch_size: int) -> Any:
        plugin = self._booster.plugin
        return plugin.prepare_dataloader(dataset, batch_size, shuffle=True, drop_last=True)

    def backward(self, loss: Tensor, optimizer: Any) -> None:
        self._booster.backward(loss, optimizer)

    def unwrap(self, model: Any) -> Any:
        return model.unwrap()

    def export(self, actor: Any, folder: Path, shard_mb: float | None = None) -> None:
        """Writes the Hugging Face model that an actor holds as `.model`, for `from_pretrained`."""
        from colossalai.checkpoint_io import GeneralCheckpointIO

        actors_file, writer = folder / "actor.pt", GeneralCheckpointIO()
        self._booster.save_model(actor, str(actors_file))
        if dist.get_rank() == 0:
            saved = torch.load(actors_file, weights_only=True)
            actors_file.unlink()
            # Once, and only at the start: the model's own keys may begin with "model." too.
            state = {name.removeprefix("model."): tensor for name, tensor in saved.items()}
            config = self.unwrap(actor).model.config
            inner = type(self.unwrap(actor).model)(config)
            inner.load_state_dict(state)
            config.save_pretrained(folder)
            if shard_mb is None:
                writer.save_model(inner, str(folder / "pytorch_model.bin"))
            else:
                writer.save_model(inner, str(folder), shard=True, size_per_shard=shard_mb)
        dist.barrier()

    def state_dict_shards(
        self, model: Any, shard_mb: float, trainable_only: bool = False
    ) -> list[dict[str, Tensor]]:
        from colossalai.checkpoint_io.utils import shard_model_checkpoint

        plain = self.unwrap(model)
        state = plain.state_dict(keep_vars=True)
        kept = {
            name: t.detach() for name, t in state.items() if t.requires_grad or not trainable_only
        }
        return [shard for shard, _ in shard_model_checkpoint(kept, shard_mb)]
