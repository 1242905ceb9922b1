"""Gemini through GeminiPlugin and the Booster."""

from collections.abc import Sequence

from harness.case import Case
from harness.engines.colossalai_adam import hybrid_adam, prepare_hybrid_adam
from harness.engines.colossalai_booster import BoosterEngine
from harness.engines.colossalai_gemini import options, process
from harness.engines.colossalai_gemini.state import GeminiState
from harness.engines.colossalai_gemini.tight_memory import tighten
from harness.engines.protocol import Job
from harness.engines.through_state import ReadsThroughState
from harness.workload.objective import Batch
from harness.workload.traits import ModelTraits


class ColossalGemini(ReadsThroughState, BoosterEngine):
    name = "colossalai-gemini"
    axes = options.AXES
    # Auto placement imports the legacy package, which takes each rank a second.
    preload = (*BoosterEngine.preload, "colossalai.legacy.zero")
    mode_axes = ("shard_param_frac",)
    smoke_variants = ({"placement_policy": "auto", "shard_param_frac": 1.0},)

    @classmethod
    def refusal(cls, case: Case, traits: ModelTraits) -> str | None:
        return options.refusal(case, traits, cls.options_of(case))

    @classmethod
    def prepare(cls, case: Case, backend: str) -> None:
        prepare_hybrid_adam(backend)

    @classmethod
    def help(cls, case: Case, traits: ModelTraits) -> Sequence[str]:
        spared = bool(cls.options_of(case)["max_prefetch"]) and case.resume != "used"
        helps = spared and case.evaluates and not case.unmended
        return ["with max_prefetch, it made no evaluation pass"] * helps

    def __init__(self, job: Job) -> None:
        from colossalai.booster.plugin import GeminiPlugin

        super().__init__(job)
        process.install_stand_ins(job.env.device, self.options)
        self.recipe = options.recipe(job.case, self.options)
        # GeminiDDP.state_dict says to load a model with shared parameters non-strictly.
        self.loads_strictly = not job.traits.tied
        plugin = GeminiPlugin(**options.plugin_arguments(job, self.options))
        self.boost(plugin, hybrid_adam(job, job.model.named_parameters()))
        if self.options["tight_memory"]:
            tighten(self.model, job.env.device)
        self._state = GeminiState(self.model, self.optimizer, job.env.device)

    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        if not self.options["max_prefetch"]:
            return super().evaluate(micro_batches)
        # A bug of the ledger would end every numerics case, so only this route keeps it in view.
        if self.help(self.job.case, self.job.traits):
            return False
        with process.no_release_in_flight(self.model):
            return super().evaluate(micro_batches)

    def close(self) -> None:
        process.release(self.booster.plugin)
