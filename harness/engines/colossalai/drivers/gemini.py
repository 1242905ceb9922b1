"""Gemini through GeminiPlugin and the Booster."""

from collections.abc import Sequence

from torch import Tensor

from harness.case import Case
from harness.engines.colossalai.declarations import gemini as declared
from harness.engines.colossalai.drivers import gemini_plugin, hybrid_support, shardformer_model
from harness.engines.colossalai.drivers.booster import BoosterEngine
from harness.engines.colossalai.drivers.gemini_tight_memory import tighten
from harness.engines.colossalai.drivers.hybrid_adam import hybrid_adam, prepare_hybrid_adam
from harness.engines.colossalai.standins import cpu_device
from harness.engines.layouts import layout_of
from harness.engines.protocol import Job
from harness.engines.recipe import Placement
from harness.workload.objective import Batch
from harness.workload.probing import traits_of


class ColossalGemini(declared.ColossalGemini, BoosterEngine):
    @classmethod
    def unsupported(cls, case: Case) -> str | None:
        if cls.options_of(case)["tp_size"] == 1:
            return None
        facts = cls.facts(case, traits_of(*case.model_key))
        # The plugin leaves parallel_output at Shardformer's default.
        return hybrid_support.unsupported(facts | {"parallel_output": True}, can_lend=False)

    @classmethod
    def prepare(cls, case: Case, backend: str) -> None:
        prepare_hybrid_adam(backend)

    def __init__(self, job: Job) -> None:
        from colossalai.booster.plugin import GeminiPlugin

        super().__init__(job)
        gemini_plugin.install_stand_ins(job.env.device, self.options)
        self.recipe = gemini_plugin.recipe(job.case, self.options)
        # GeminiDDP.state_dict says to load a model with shared parameters non-strictly.
        self.loads_strictly = not job.traits.tied
        self._tp_size = int(self.options["tp_size"])
        if self._tp_size > 1:
            cpu_device.install_shardformer(job.env.device)
        arguments = gemini_plugin.plugin_arguments(job, self.options)
        plugin = GeminiPlugin(tp_size=self._tp_size, **arguments)
        self.boost(plugin, hybrid_adam(job, job.model.named_parameters()))
        if self.options["tight_memory"]:
            tighten(self.model, job.env.device)
        self.use_layout(layout_of(self.model, self.optimizer))
        if self._tp_size > 1:
            self.modules = dict(job.model.named_modules())  # Shardformer has replaced some
            # The ranks get the batches that the plugin's own loader would deal them.
            sampler = plugin.prepare_dataloader(range(job.env.world_size), 1).sampler
            self.placement = Placement(sampler.rank, sampler.num_replicas)

    def loss_of(self, batch: Batch) -> Tensor:
        if self._tp_size == 1:
            return super().loss_of(batch)
        output = self.model(**shardformer_model.inputs_for(self.job.model, batch))
        if head := self.modules.get("lm_head"):
            group = self.booster.plugin.tp_group
            output["logits"] = shardformer_model.whole_vocabulary(output["logits"], head, group)
        return self.job.objective.of_output(output, batch.label)

    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        if not self.options["max_prefetch"]:
            return super().evaluate(micro_batches)
        # A bug of the ledger would end every numerics case, so only this route keeps it in view.
        if self.help(self.job.case, self.job.traits):
            return False
        with gemini_plugin.no_release_in_flight(self.model):
            return super().evaluate(micro_batches)

    def close(self) -> None:
        if self._tp_size > 1:
            shardformer_model.forget()
        gemini_plugin.release(self.booster.plugin)
