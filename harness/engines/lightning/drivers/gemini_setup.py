"""GeminiStrategy, with the default options of the colossalai-gemini engine."""

from typing import Any

import torch

from harness.case import Options
from harness.engines.colossalai.declarations.gemini import ColossalGemini
from harness.engines.colossalai.drivers import gemini_plugin
from harness.engines.colossalai.drivers.hybrid_adam import hybrid_adam, prepare_hybrid_adam
from harness.engines.lightning.drivers.setup import StrategySetup, launch
from harness.engines.protocol import Job

DEFAULTS = {name: values[0] for name, values in ColossalGemini.axes.items()}


class GeminiSetup(StrategySetup):
    prepare = staticmethod(prepare_hybrid_adam)

    def __init__(self, job: Job, options: Options) -> None:
        from harness.engines.lightning.gemini_strategy import GeminiStrategy

        super().__init__(job, options)
        gemini_plugin.install_stand_ins(job.env.device, DEFAULTS)
        self.recipe = gemini_plugin.recipe(job.case, DEFAULTS)
        strategy = GeminiStrategy(**gemini_plugin.plugin_arguments(job, DEFAULTS))
        self.fabric = launch(job.env, strategy)

    def build_optimizer(self) -> torch.optim.Optimizer:
        return hybrid_adam(self.job, self.job.model.named_parameters())

    def update(self, model: Any, optimizer: Any) -> float | None:
        optimizer.step()
        return optimizer.get_grad_norm()

    def close(self) -> None:
        gemini_plugin.release(self.fabric.strategy.plugin)
