"""One engine, built and stepped, with its state read out for the judge."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from harness.case import OWN
from harness.causes import Cause
from harness.causes.state import working_weights_not_the_masters
from harness.emulated import races
from harness.engines import compiling
from harness.engines.protocol import Engine, Job, LossScaling
from harness.events import log
from harness.judge.snapshot import ParameterLayout, Snapshot, dtype_figures
from harness.judge.tensors import copied, holds
from harness.judge.trace import Figure, Moment
from harness.judge.update import moment_keys
from harness.reference.context import NothingMoreToLearn, RankContext
from harness.reference.setup import Setup
from harness.training import live_state
from harness.training.dropout_masks import DropoutMasks, seed_as_a_user_would
from harness.training.unwritten_memory import unwritten_memory_as_nan
from harness.workload.objective import DTYPES
from harness.workload.optimizer import RATE, OptimizerPlan
from harness.workload.own_optimizer import OwnOptimizerPlan
from harness.workload.user_files import described

# Far from overflow for gradients near one, and still clear of underflow after five back-offs.
INITIAL_LOSS_SCALE = 2.0**9


class EvaluationCrashed(RuntimeError):
    """The engine's evaluation pass raised. Its training may be sound all the same."""


class StepReport(NamedTuple):
    losses: list[float]
    gradient_norm: float | None
    masks: tuple[int, ...]  # checksums of dropout's


def plan_optimizer(context: RankContext, layout: ParameterLayout) -> OptimizerPlan:
    case = context.case
    masters = torch.float32 if context.engine.keeps_masters(case) else DTYPES[case.precision]
    vectors = frozenset(name for name, shape in layout.shapes.items() if len(shape) < 2)
    # Adam's usual eps turns rounding noise in a near-zero gradient into a whole step, which a
    # free-running comparison cannot bear; and in fp16 state it is zero.
    damped = case.judge == "loose" or masters == torch.float16
    plan = OptimizerPlan(
        kind=case.optimizer,
        # Coarse masters must move by many ulps, or a lost update would pass as rounding.
        lr=RATE if masters == torch.float32 else 4 * RATE,
        eps=2**-7 if damped else 2**-27,
        scheduled=case.schedule,
        second_group=vectors if case.two_groups else frozenset(),
    )
    if case.optimizer == OWN:
        shapes = tuple(layout.shapes[name] for name in layout.trainable)
        factory = context.model.optimizer_factory
        plan = OwnOptimizerPlan(**vars(plan), factory=factory, shapes=shapes)
    return context.engine.optimizer_plan(case, plan, layout)


def _build_model(context: RankContext, seed: int, spare: list[nn.Module]) -> nn.Module:
    case, device = context.case, context.env.device
    if case.init != "plain":  # from another seed, so that weights which were not loaded show
        model = context.model.build(seed + 1, case.recompute, case.dropout, lazily=True)
    else:
        model = spare.pop() if spare else context.model.build(seed, case.recompute, case.dropout)
        model = model.to(device)
    if case.compile != "off":
        compiling.prepare(model, case.compile)
    return model


def _initial_state(plain: nn.Module) -> dict[str, Any]:
    tensors = (*plain.named_parameters(remove_duplicate=False), *plain.named_buffers())
    initial = {name: tensor.detach() for name, tensor in tensors} | plain.state_dict()
    return {"initial": initial, "saved_names": tuple(plain.state_dict())}


def _build_engine(context: RankContext, job: Job, seed: int) -> Engine:
    case = context.case
    if case.compile != "off":
        compiling.start_afresh()
    if case.init != "plain":
        torch.manual_seed(seed)
    if case.dropout:
        # Engines derive their generators' seeds from the global one, as they are built. So a
        # first build has to show which ranks share their data.
        first = context.engine(dataclasses.replace(job, modules={}))
        first.close()
        seed_as_a_user_would(seed, first.placement.data_rank)
    races.start_afresh()  # an earlier engine's trace may be thrown away
    with context.engine_at_work(Moment(0, "start")), unwritten_memory_as_nan():
        return context.engine(job)


class EngineRun:
    def __init__(self, context: RankContext, seed: int, loss_scaling: LossScaling) -> None:
        self.context, self.seed, self.loss_scaling = context, seed, loss_scaling
        case, env = context.case, context.env
        context.tidy()
        spare = [context.model.build(seed, case.recompute, case.dropout)]
        self.layout, buffers = ParameterLayout.of(spare[0]), copied(dict(spare[0].named_buffers()))
        frozen_dtypes = frozenset(
            (name, p.dtype)
            for name, p in spare[0].named_parameters(remove_duplicate=False)
            if p.is_floating_point() and p.dtype != torch.float32
        )
        self.plan = plan_optimizer(context, self.layout)
        self.objective = context.model.objective(env.device)
        job = Job(
            case=case,
            env=env,
            build_model=functools.partial(_build_model, context, seed, spare),
            traits=context.traits,
            objective=self.objective,
            optimizer=self.plan,
            loss_scaling=loss_scaling,
            reshards=context.reshards,
            **({} if case.init == "plain" else _initial_state(spare.pop())),
        )
        self.masks = DropoutMasks(context) if case.dropout else None
        self.latest_moment = Moment(0, "start")
        self.engine = _build_engine(context, job, seed)
        spare.clear()
        self.recipe = dataclasses.replace(self.engine.recipe, frozen_dtypes=frozen_dtypes)
        self.setup = Setup(
            context, self.recipe, self.engine.placement, self.layout, self.plan, buffers
        )
        # Adam's or SGD's. Of any other optimizer, all that it keeps is read.
        self.state_keys = () if self.plan.is_replayed else moment_keys(self.plan.optimizer_class)

    def step(self, step: int, loss_weight: float = 1.0) -> StepReport:
        self.objective.weight = loss_weight
        batches = self.setup.batches(step)
        self.context.tidy()
        moment = Moment(step, "training")
        with self._masks_judged(moment), self.at_work(moment):
            norm = self.engine.step(batches)
        losses, masks = self.objective.take_losses(), self.masks.last if self.masks else ()
        return StepReport(losses, None if norm is None else float(norm), masks)

    @contextlib.contextmanager
    def at_work(self, moment: Moment) -> Iterator[None]:
        """Around each call of the engine."""
        self.latest_moment = moment
        with self.context.engine_at_work(moment), unwritten_memory_as_nan():
            yield

    def _masks_judged(self, moment: Moment) -> contextlib.AbstractContextManager[None]:
        if not self.masks:
            return contextlib.nullcontext()
        return self.masks.judged(self.engine, moment, trains=moment.situation == "training")

    def evaluate(self, step: int) -> bool:
        """An evaluation pass over a step's batches, if the engine has one."""
        batches = self.setup.batches(step)
        if crash := self.context.evaluation_crash:
            self.context.trace.notes.append(
                f"only training was judged. EVALUATION CRASHES: {crash}"
            )
            return False
        moment = Moment(step - 1, "evaluating")
        try:
            with self._masks_judged(moment), self.at_work(moment):
                evaluated = self.context.traits.evaluates and self.engine.evaluate(batches)
        except Exception as error:
            raise EvaluationCrashed(described(error)) from error
        losses = self.objective.take_losses()
        if evaluated and self.engine.placement.holds_loss and not losses:
            raise RuntimeError("the adapter's evaluation pass computed no loss")
        if not evaluated:
            who = "engine" if self.context.traits.evaluates else "model"
            self.context.trace.notes.append(f"no evaluation pass: the {who} cannot make one here")
        return evaluated

    def view(self, moment: Moment) -> Snapshot:
        """Reads the engine's state, and records what must hold of it at any moment.

        The engine's next move may change what this returns: see `kept`.
        """
        engine, trace, recipe = self.engine, self.context.trace, self.recipe
        self.context.tidy()
        if self.context.env.device.type == "cuda":  # a side stream may still be writing, by right
            torch.cuda.synchronize()
        with self._well_shaped(moment):
            state = live_state.view_of(
                engine.reader, self.layout, self.state_keys, recipe.optimizer_state
            )
        working = self._working_figures(moment, state)
        cause = working_weights_not_the_masters()
        trainable = {n: state.masters[n] for n in self.layout.trainable if n in state.masters}
        figures = [
            *(figure._replace(cause=cause) for figure in working.values()),
            *dtype_figures("dtype", trainable, recipe.masters),
            *dtype_figures(
                "dtype", state.flat_moments if self.state_keys else {}, recipe.optimizer_state
            ),
        ]
        state = dataclasses.replace(
            state,
            schedule_position=0 if engine.scheduler is None else engine.scheduler.last_epoch,
            stale=frozenset(name for name, figure in working.items() if figure.error),
        )
        trace.figures.append((moment, figures))
        trace.events.append(log.encode(live_state.event_of(moment, state)))
        return state

    def kept(self, view: Snapshot) -> Snapshot:
        if self.context.traits.heavy:  # checksums hold the replicas to those that are judged
            view = view.only(view.holders.judged.__contains__)
        self.context.tidy()
        return view.mapped(lambda _, values: values.clone())

    def snapshot(self, moment: Moment) -> Snapshot:
        return self.kept(self.view(moment))

    def state_figures(
        self,
        moment: Moment,
        now: Snapshot,
        expected: Snapshot,
        label: str,
        cause_of: Callable[[str], Cause],
    ) -> dict[str, list[Figure]]:
        """Holds the engine's present state to an earlier one, exactly.

        The figures are by part, and `cause_of` gives the cause for a part's name.
        """
        working = self._working_figures(moment, expected)
        figures = {
            "working weights": [
                figure._replace(
                    quantity=f"{label} working weights", cause=cause_of("working weights")
                )
                for name, figure in working.items()
                if name not in expected.stale
            ]
        }
        for part in expected.parts():
            figures[part] = expected.part_figures(part, now, label, cause_of(part))
        return figures

    def figures_against(
        self, moment: Moment, expected: Snapshot, label: str, cause: Cause
    ) -> list[Figure]:
        by_part = self.state_figures(moment, self.view(moment), expected, label, lambda _: cause)
        return [figure for figures in by_part.values() for figure in figures]

    def _working_figures(self, moment: Moment, state: Snapshot) -> dict[str, Figure]:
        with self._well_shaped(moment):
            reader, dtypes = self.engine.reader, self.recipe.weights_of
            return live_state.working_figures(reader, self.layout, state.weights, dtypes)

    @contextlib.contextmanager
    def _well_shaped(self, moment: Moment) -> Iterator[None]:
        try:
            yield
        except live_state.Misshapen as error:
            faults = error.faults.items()
            figures = [holds("names and shapes", name, False, cause) for name, cause in faults]
            self.context.trace.figures.append((moment, figures))
            raise NothingMoreToLearn from None


@contextlib.contextmanager
def training(
    context: RankContext,
    *,
    growth_interval: int,
    seed: int | None = None,
    loss_scale: float = INITIAL_LOSS_SCALE,
) -> Iterator[EngineRun]:
    seed = context.case.seed if seed is None else seed
    run = EngineRun(context, seed, LossScaling(loss_scale, growth_interval))
    # After any other error the ranks are dropped, and closing could wait on a peer for ever.
    try:
        yield run
    except NothingMoreToLearn:
        _close(run)
        raise
    _close(run)


def _close(run: EngineRun) -> None:
    run.engine.close()
    if run.context.env.device.type == "cuda":  # the next engine inherits no work from this one
        with run.context.engine_at_work(run.latest_moment):
            torch.cuda.synchronize()
