"""One engine, built and stepped, with its state copied out for the judge."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.case import Case
from harness.checks.bench import Bench, NothingMoreToLearn
from harness.checks.casts import cast_inputs, takes_label_as_input
from harness.checks.endings import EvaluationCrashed
from harness.checks.unwritten_memory import unwritten_memory_as_nan
from harness.engines.protocol import Job, LossScaling, OptimizerState, Tensors
from harness.engines.recipe import DTYPES
from harness.judge.snapshot import Layout, Snapshot, dtype_figures, layout_faults, working_figures
from harness.judge.tensors import identical
from harness.judge.trace import Moment
from harness.judge.update import moment_keys
from harness.workload.objective import Batch
from harness.workload.optimizer import TORCH_OPTIMIZERS, OptimizerPlan
from harness.workload.user_files import described

# Far from overflow for gradients near one, and still clear of underflow after five back-offs.
INITIAL_LOSS_SCALE = 2.0**9
# Each seed reads the loader from another place.
BATCHES_BETWEEN_SEEDS = 37


class StepReport(NamedTuple):
    losses: list[float]
    gradient_norm: float | None


def plan_optimizer(case: Case, model: nn.Module, masters: torch.dtype) -> OptimizerPlan:
    vectors = frozenset(name for name, tensor in model.named_parameters() if tensor.ndim < 2)
    # Adam's usual eps turns rounding noise in a near-zero gradient into a whole step, which a
    # free-running comparison cannot bear; and in fp16 state it is zero.
    damped = case.judge == "loose" or masters == torch.float16
    return OptimizerPlan(
        kind=case.optimizer,
        # Coarse masters must move by many ulps, or a lost update would pass as rounding.
        lr=2**-7 if masters == torch.float32 else 2**-5,
        eps=2**-7 if damped else 2**-27,
        scheduled=case.schedule,
        second_group=vectors if case.two_groups else frozenset(),
    )


def copied(tensors: Tensors) -> Tensors:
    return {name: _copy(tensor) for name, tensor in tensors.items()}


def _copy(tensor: Tensor) -> Tensor:
    if type(tensor) is Tensor and not tensor.requires_grad and tensor.is_cpu:
        return tensor.clone()
    with torch._C.DisableTorchFunctionSubclass():  # an engine's subclass may act on any use
        return tensor.detach().as_subclass(Tensor).to("cpu", copy=True)


class Training:
    def __init__(self, bench: Bench, seed: int, loss_scaling: LossScaling) -> None:
        case = bench.case
        model = bench.model.build(seed, case.recompute).to(bench.env.device)
        self.bench = bench
        self.layout = Layout.of(model)
        self.initial_weights = copied(dict(model.named_parameters()))
        self.initial_buffers = copied(dict(model.named_buffers()))
        self.loss_scaling = loss_scaling
        masters = torch.float32 if bench.engine.keeps_masters(case) else DTYPES[case.precision]
        self.plan = plan_optimizer(case, model, masters)
        self.objective = bench.model.objective(bench.env.device)
        job = Job(case, bench.env, model, bench.traits, self.objective, self.plan, loss_scaling)
        with unwritten_memory_as_nan():
            self.engine = bench.engine(dataclasses.replace(job, reshards=bench.reshards))
        self.recipe = self.engine.recipe
        device, name = bench.env.device, case.engine
        self._casts_labels = takes_label_as_input(bench.model, device, self.recipe, name)

    def batches(self, step: int) -> list[Batch]:
        """This rank's micro-batches. No two steps, and no two data-parallel ranks, share one."""
        case, placement = self.bench.case, self.engine.placement
        turn = (step - 1) * placement.data_size + placement.data_rank
        first = case.seed * BATCHES_BETWEEN_SEEDS + turn * case.accumulate
        batches = self.bench.model.batches_on(
            self.bench.env.device, range(first, first + case.accumulate)
        )
        return [cast_inputs(batch, self.recipe, self._casts_labels) for batch in batches]

    def step(self, step: int, loss_weight: float = 1.0) -> StepReport:
        self.objective.weight = loss_weight
        batches = self.batches(step)
        self.bench.tidy()
        with unwritten_memory_as_nan():
            norm = self.engine.step(batches)
        return StepReport(self.objective.take_losses(), None if norm is None else float(norm))

    def evaluate(self, step: int) -> bool:
        """An evaluation pass over a step's batches, if the engine has one."""
        batches = self.batches(step)
        if crash := self.bench.evaluation_crash:
            self.bench.trace.notes.append(f"only training was judged. EVALUATION CRASHES: {crash}")
            return False
        try:
            with unwritten_memory_as_nan():
                evaluated = self.bench.traits.evaluates and self.engine.evaluate(batches)
        except Exception as error:
            raise EvaluationCrashed(described(error)) from error
        losses = self.objective.take_losses()
        if evaluated and self.engine.placement.holds_loss and not losses:
            raise RuntimeError("the adapter's evaluation pass computed no loss")
        if not evaluated:
            who = "engine" if self.bench.traits.evaluates else "model"
            self.bench.trace.notes.append(f"no evaluation pass: the {who} cannot make one here")
        return evaluated

    def snapshot(self, moment: Moment) -> Snapshot:
        """Copies the engine's state, and records what must hold of it at any moment."""
        engine, trace = self.engine, self.bench.trace
        self.bench.tidy()
        masters = copied(engine.masters())
        self.bench.tidy()
        moments, steps = self.sorted_state(engine.optimizer_state())
        self.bench.tidy()
        snapshot = Snapshot(
            masters=masters,
            moments=moments,
            steps=steps,
            working=copied(engine.working_weights()),
            buffers=copied(engine.buffers()),
            loss_scale=float(engine.loss_scale()),
            schedule_position=0 if engine.scheduler is None else engine.scheduler.last_epoch,
        )
        faults = layout_faults(snapshot, self.layout)
        if self.on_any_rank(bool(faults)):
            trace.figures.append((moment, faults))
            raise NothingMoreToLearn
        trainable = {name: masters[name] for name in self.layout.trainable}
        figures = [
            *working_figures(snapshot, self.layout, self.recipe.weights_of),
            *dtype_figures("dtype", trainable, self.recipe.masters),
            *dtype_figures("dtype", snapshot.flat_moments, self.recipe.optimizer_state),
        ]
        trace.figures.append((moment, figures))
        trace.checksums.append((moment, snapshot.checksums()))
        for name, weight in snapshot.working.items() if self.bench.traits.heavy else ():
            master = masters[self.layout.first_names[name]]
            if weight.dtype == master.dtype and identical(weight, master):
                snapshot.working[name] = master  # one copy serves as both
        return dataclasses.replace(snapshot, masters={n: masters[n] for n in self.layout.shapes})

    def sorted_state(self, state: OptimizerState) -> tuple[dict[str, Tensors], Tensors]:
        """Copies of the moments and the step counts, with zeros for what does not exist yet."""

        def moment(name: str, key: str) -> Tensor:
            value = state.get(name, {}).get(key)
            if isinstance(value, Tensor):
                return _copy(value)
            return torch.zeros(self.layout.shapes[name], dtype=self.recipe.optimizer_state)

        names = self.layout.trainable
        keys = moment_keys(TORCH_OPTIMIZERS[self.plan.kind])
        moments = {key: {name: moment(name, key) for name in names} for key in keys}
        if self.plan.kind == "sgd":
            return moments, {}
        return moments, {n: torch.tensor(float(state.get(n, {}).get("step", 0))) for n in names}

    def on_any_rank(self, condition: bool) -> bool:
        count = torch.tensor(int(condition), device=self.bench.env.device)
        dist.all_reduce(count)
        return bool(count)


@contextlib.contextmanager
def training(
    bench: Bench,
    *,
    growth_interval: int,
    seed: int | None = None,
    loss_scale: float = INITIAL_LOSS_SCALE,
) -> Iterator[Training]:
    seed = bench.case.seed if seed is None else seed
    run = Training(bench, seed, LossScaling(loss_scale, growth_interval))
    # After any other error the ranks are dropped, and closing could wait on a peer for ever.
    try:
        yield run
    except NothingMoreToLearn:
        run.engine.close()
        raise
    run.engine.close()
