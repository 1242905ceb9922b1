"""Deals the blocks of an nn.Sequential out to a pipeline, and reads its layer files back."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.case import Options
from harness.engines.reader import Tensors
from harness.engines.recipe import Placement


class Pipeline:
    def __init__(
        self, model: nn.Module, options: Options, loss_of_output: Callable[[Any, Any], Tensor]
    ) -> None:
        import deepspeed.pipe

        self._blocks = dict(model.named_children())
        layers = list(self._blocks.values())
        num_stages = int(options["num_stages"])
        module_class, loss_stage = deepspeed.pipe.PipelineModule, num_stages - 1
        if options["dualpipev"]:
            # The layers run down the ranks and back up, so each rank needs two.
            module_class, loss_stage = deepspeed.pipe.DualPipeVModule, 0
            layers += [nn.Identity() for _ in range(2 * num_stages - len(layers))]
        self.module = module_class(
            layers, num_stages, loss_fn=loss_of_output, partition_method="uniform"
        )
        self._grid = self.module.mpu()
        self.placement = Placement(
            self._grid.get_data_parallel_rank(),
            self._grid.get_data_parallel_world_size(),
            holds_loss=self._grid.get_stage_id() == loss_stage,
        )

    def local_blocks(self) -> nn.Module:
        """This rank's part of the model, under the plain model's names."""
        here = set(self.module.children())
        return nn.ModuleDict({name: block for name, block in self._blocks.items() if block in here})

    def process_groups(self) -> list[Any]:
        """All that this rank joined for the pipeline. DeepSpeed never destroys them."""
        return [
            self.module.world_group,
            self._grid.get_model_parallel_group(),
            self._grid.get_data_parallel_group(),
            self._grid.get_pipe_parallel_group(),
            self._grid.get_slice_parallel_group(),
        ]

    def read_layers(self, directory: Path) -> Tensors:
        state: Tensors = {}
        for index, block in enumerate(self._blocks):
            pattern = f"layer_{index:02d}-*model_states.pt"
            path = next(directory.glob(pattern), directory / pattern)
            layer = torch.load(path, "cpu", weights_only=True)
            state |= {f"{block}.{name}": tensor for name, tensor in layer.items()}
        return state
