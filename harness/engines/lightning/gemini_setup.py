"""GeminiStrategy, with the default options of the colossalai-gemini engine."""

from typing import Any

import torch

from harness.case import Case, Options
from harness.engines.colossalai_adam import hybrid_adam
from harness.engines.colossalai_gemini import ColossalGemini, process
from harness.engines.colossalai_gemini import options as gemini
from harness.engines.colossalai_gemini.state import GeminiState
from harness.engines.lightning.setups import Setup, launch
from harness.engines.protocol import Job
from harness.engines.through_state import ReadsThroughState
from harness.workload.traits import ModelTraits


class GeminiSetup(ReadsThroughState, Setup):
    own_axes = ("joint_setup",)
    wraps = ColossalGemini

    @staticmethod
    def refusal(case: Case, traits: ModelTraits, options: Options) -> str | None:
        return gemini.refusal(case, traits, gemini.DEFAULTS)

    def __init__(self, job: Job, options: Options) -> None:
        from harness.engines.lightning.gemini_strategy import GeminiStrategy

        super().__init__(job, options)
        process.install_stand_ins(job.env.device, gemini.DEFAULTS)
        self.recipe = gemini.recipe(job.case, gemini.DEFAULTS)
        strategy = GeminiStrategy(**gemini.plugin_arguments(job, gemini.DEFAULTS))
        self.fabric = launch(job.env, strategy)

    def build_optimizer(self) -> torch.optim.Optimizer:
        return hybrid_adam(self.job, self.job.model.named_parameters())

    def attach(self, model: Any, optimizer: Any) -> None:
        super().attach(model, optimizer)
        gemini_optimizer = optimizer.optimizer
        self._state = GeminiState(gemini_optimizer.module, gemini_optimizer, self.job.env.device)

    def update(self) -> float | None:
        self.optimizer.step()
        return self.optimizer.get_grad_norm()

    def close(self) -> None:
        process.release(self.fabric.strategy.plugin)
