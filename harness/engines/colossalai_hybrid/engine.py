"""Trains through the plugin, and hands the harness whole tensors."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from harness.case import Case
from harness.engines.colossalai_booster import BoosterEngine
from harness.engines.colossalai_hybrid import options, support
from harness.engines.colossalai_hybrid.plugin import build_plugin
from harness.engines.colossalai_hybrid.state import Assembly, PlainNames, ReplicatedState
from harness.engines.colossalai_zero_state import ZeroState
from harness.engines.protocol import Job, OptimizerState, Tensors, evaluating
from harness.engines.recipe import DTYPES, Placement, Recipe
from harness.engines.standins import colossalai_shardformer, gloo_lists, gloo_transfer_handles
from harness.engines.through_state import ReadsThroughState
from harness.workload.objective import Batch
from harness.workload.probing import traits_of
from harness.workload.traits import ModelTraits


class ColossalHybrid(ReadsThroughState, BoosterEngine):
    name = "colossalai-hybrid"
    axes = options.AXES
    mode_axes = ("parallel", "zero", "zero_stage")
    pinned = (
        Case(
            model="llama",
            engine="colossalai-hybrid",
            options={
                "parallel": "tp_pp",
                "zero": True,
                "enable_sequence_parallelism": True,
                "enable_flash_attention": True,
                "pp_style": "zbv",
                "overlap_allgather": True,
            },
            precision="bf16",
            world_size=4,
            accumulate=4,
        ),
        Case(
            model="llama",
            engine="colossalai-hybrid",
            options={
                "parallel": "tp_pp",
                "zero": True,
                "enable_sequence_parallelism": True,
                "enable_flash_attention": True,
                "pp_style": "zbv",
            },
            precision="bf16",
            world_size=4,
            accumulate=2,
            recompute=True,
            two_groups=True,
        ),
    )

    @classmethod
    def refusal(cls, case: Case, traits: ModelTraits) -> str | None:
        return options.refusal(case, cls.options_of(case), traits)

    @classmethod
    def unsupported(cls, case: Case) -> str | None:
        return support.unsupported(traits_of(case.model, case.full_size).class_name)

    @classmethod
    def help(cls, case: Case, traits: ModelTraits) -> Sequence[str]:
        given, own = list(super().help(case, traits)), cls.options_of(case)
        if own["mend_evaluation"] and "pp" in str(own["parallel"]) and case.evaluates:
            if own["pp_style"] == "zbv":
                given.append("its pipeline made no evaluation pass")
            else:
                given.append("its pipeline evaluated under no_sync")
        return given

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        colossalai_shardformer.install(job.env.device)
        gloo_lists.install(job.env.device)
        gloo_transfer_handles.install(job.env.device)
        plain = PlainNames.of(job.model)
        self._plugin = build_plugin(job, self.options, self.scaler_arguments)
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
        held = {plain.first_names[name]: own for name, own in job.model.named_parameters()}
        self._state = (ZeroState if self.options["zero"] else ReplicatedState)(self.optimizer, held)
        self._assembly = Assembly(self._plugin, job.model, plain)

    def _holds_loss(self) -> bool:
        stages = self._plugin.stage_manager
        if stages is None:
            return True
        # A zero-bubble pipeline runs down the stages and back.
        return stages.stage == (0 if stages.use_zbv else stages.num_stages - 1)

    def accumulate(self, micro_batches: Sequence[Batch]) -> None:
        pipelined = self._plugin.enable_pipeline_parallelism
        runs = options.pipeline_runs(self.job.case) if pipelined else len(micro_batches)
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
                runs = options.pipeline_runs(self.job.case)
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
        """As a tokenizer gives them: Shardformer's forward passes count on the mask."""
        if isinstance(batch.data, Mapping):
            inputs = dict(batch.data)
        else:
            inputs = {str(self.job.model.main_input_name): batch.data}
        if "input_ids" in inputs:
            inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
        if type(self.job.model).__name__ == "GPT2LMHeadModel":
            # Shardformer's forward pass raises without labels. Its own loss goes unused.
            inputs.setdefault("labels", inputs["input_ids"])
        return inputs

    def _loss(self, output: Any, batch: Batch) -> Tensor:
        head = self.modules.get("lm_head")
        if self.options["parallel_output"] and head is not None:
            output["logits"] = self._whole_logits(output["logits"], head)
        return self.job.objective.of_output(output, batch.label)

    def _whole_logits(self, logits: Tensor, head: Any) -> Tensor:
        """Gathers what `parallel_output` leaves apart, as a user with a loss of their own must."""
        from colossalai.shardformer.layer import _operation

        if self._plugin.sp_size > 1:
            logits = _operation.gather_sp_output(logits, self._plugin.shard_config)
        if self._plugin.tp_size > 1 and not head.gather_output:
            share = head.new_num_embeddings // self._plugin.tp_size
            logits = pad(logits, (0, share - logits.shape[-1]))
            logits = _operation.gather_forward_split_backward(logits, -1, self._plugin.tp_group)
            logits = logits[..., : head.old_num_embeddings]
        return logits

    def masters(self) -> Tensors:
        return self._assembly.of_all_stages(self._state.masters())

    def optimizer_state(self) -> OptimizerState:
        return self._assembly.optimizer_state(self._state.optimizer_state())

    def working_weights(self) -> Tensors:
        self._state.await_weights()
        held = self.job.model.named_parameters(remove_duplicate=False)
        return self._assembly.of_this_stage({name: own.data for name, own in held})

    def padding(self, name: str) -> int:
        return self._assembly.padding.get(name, 0)

    def close(self) -> None:
        from colossalai.shardformer.layer.utils import Randomizer
        from colossalai.tensor.d_tensor.api import clear_layout_converter

        self._state.await_weights()
        gloo_transfer_handles.finish_all()
        # Stages count their layers apart, and the next engine asserts that its ranks agree.
        Randomizer.reset_index()
        # Its plans are found by shape alone, and name this engine's groups.
        clear_layout_converter()
        super().close()
