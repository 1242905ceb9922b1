"""HybridParallelPlugin: tensor, pipeline and sequence parallelism, and ZeRO."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.case import Case
from harness.engines.colossalai.declarations import hybrid as declared
from harness.engines.colossalai.drivers import hybrid_support, shardformer_model
from harness.engines.colossalai.drivers.booster import BoosterEngine
from harness.engines.colossalai.drivers.hybrid_plugin import build_plugin
from harness.engines.colossalai.readers import await_gathers
from harness.engines.colossalai.standins import cpu_device
from harness.engines.layouts import layout_of
from harness.engines.protocol import Job, evaluating
from harness.engines.recipe import Placement, Recipe
from harness.engines.standins import gloo_lists, gloo_transfer_handles
from harness.workload.objective import DTYPES, Batch
from harness.workload.probing import traits_of
from harness.workload.traits import ModelTraits


class ColossalHybrid(declared.ColossalHybrid, BoosterEngine):
    @classmethod
    def unsupported(cls, case: Case) -> str | None:
        return hybrid_support.unsupported(cls.facts(case, traits_of(*case.model_key)))

    @classmethod
    def help(cls, case: Case, traits: ModelTraits) -> Sequence[str]:
        given = list(super().help(case, traits))
        if hybrid_support.lends_a_name(cls.facts(case, traits)):
            given.append(hybrid_support.NAME_LENT)
        return given

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        cpu_device.install_shardformer(job.env.device)
        gloo_lists.install(job.env.device)
        gloo_transfer_handles.install(job.env.device)
        self._plugin = build_plugin(job, self.options)
        with hybrid_support.name_lent(self.facts(job.case, job.traits)):
            self.boost(self._plugin, job.optimizer.build(job.model.named_parameters()))
        dtype = DTYPES[job.case.precision]
        self.recipe = Recipe(
            compute=dtype,
            reduction=torch.float32 if self.options["communication_dtype"] == "fp32" else dtype,
            accumulation=dtype,
            buffers=dtype,
            skips_nonfinite=dtype == torch.float16,
            rebuilds_buckets=self.model.use_ddp,
        )

        # The plugin changes the model in place, and empties the modules of other stages.
        self.modules = {
            path: module
            for path, module in job.model.named_modules()
            if [*module.parameters(), *module.buffers()]
        }
        group = self._plugin.dp_group
        self.placement = Placement(
            dist.get_rank(group), dist.get_world_size(group), self._holds_loss()
        )
        self.use_layout(layout_of(self.model, self.optimizer))

    def _holds_loss(self) -> bool:
        stages = self._plugin.stage_manager
        if stages is None:
            return True
        # A zero-bubble pipeline runs down the stages and back.
        return stages.stage == (0 if stages.use_zbv else stages.num_stages - 1)

    def accumulate(self, micro_batches: Sequence[Batch]) -> None:
        pipelined = self._plugin.enable_pipeline_parallelism
        runs = declared.pipeline_runs(self.job.case) if pipelined else len(micro_batches)
        size = len(micro_batches) // runs
        for run in range(runs):
            batches = micro_batches[run * size : (run + 1) * size]
            with contextlib.ExitStack() as stack:
                if self.job.case.no_sync and run < runs - 1:
                    stack.enter_context(self.booster.no_sync(self.model, self.optimizer))
                if pipelined:
                    self._run_pipeline(batches, runs)
                else:
                    output = self.model(**self._inputs(batches[0]))
                    self.booster.backward(self._loss(output, batches[0]) / runs, self.optimizer)

    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        if self.options["mend_evaluation"] and self.options["pp_style"] == "zbv":
            return False  # that schedule crashes in any pass without gradients
        self.gathers.withhold()
        with evaluating(self.model), contextlib.ExitStack() as stack:
            if self._plugin.enable_pipeline_parallelism:
                if self.options["mend_evaluation"]:  # without which tied weights crash
                    stack.enter_context(self.booster.no_sync(self.model, self.optimizer))
                runs = declared.pipeline_runs(self.job.case)
                self._run_pipeline(micro_batches[: len(micro_batches) // runs], runs)
            else:
                self._loss(self.model(**self._inputs(micro_batches[0])), micro_batches[0])
        return True

    def _run_pipeline(self, batches: Sequence[Batch], runs: int) -> None:
        inputs = [self._inputs(batch) for batch in batches]
        joined = {key: torch.cat([each[key] for each in inputs]) for key in inputs[0]}
        waiting = iter(batches)  # every schedule finishes micro-batches in their order
        self.booster.execute_pipeline(
            iter([joined]),
            self.model,
            lambda output, _: self._loss(output, next(waiting)) / runs,
            self.optimizer,
        )

    def _inputs(self, batch: Batch) -> dict[str, Tensor]:
        return shardformer_model.inputs_for(self.job.model, batch)

    def _loss(self, output: Any, batch: Batch) -> Tensor:
        head = self.modules.get("lm_head")
        if self.options["parallel_output"] and head is not None:
            output["logits"] = self._whole_logits(output["logits"], head)
        return self.job.objective.of_output(output, batch.label)

    def _whole_logits(self, logits: Tensor, head: Any) -> Tensor:
        from colossalai.shardformer.layer import _operation

        if self._plugin.sp_size > 1:
            logits = _operation.gather_sp_output(logits, self._plugin.shard_config)
        if self._plugin.tp_size > 1:
            logits = shardformer_model.whole_vocabulary(logits, head, self._plugin.tp_group)
        return logits

    def close(self) -> None:
        await_gathers(self.job.model.parameters())
        gloo_transfer_handles.finish_all()
        shardformer_model.forget()
        super().close()
