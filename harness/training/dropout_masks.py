"""Has an engine's dropout draw its masks, which are judged and not applied.

Applied, they would differ from the references', and no gradient could be compared.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from harness.collectives.messages import from_all_ranks
from harness.emulated import races
from harness.engines.protocol import Engine
from harness.judge.masks import Draw, RankDraws, mask_figures, rate_figure
from harness.judge.slices import local
from harness.judge.tensors import checksum
from harness.judge.trace import Moment
from harness.judge.verdict import CannotJudge
from harness.reference.context import RankContext
from harness.workload.dropout import calls_without_effect
from harness.workload.specimen import Specimen

# Engines add small offsets to the seed, which must not bring two ranks to the same one.
SEEDS_BETWEEN_DATA_RANKS = 2**18


def seed_as_a_user_would(seed: int, data_rank: int) -> None:
    torch.manual_seed(seed + data_rank * SEEDS_BETWEEN_DATA_RANKS)


@contextlib.contextmanager
def _recorded() -> Iterator[list[Draw]]:
    draws: list[Draw] = []

    @races.unwatched()
    def record(rate: float, given: Tensor, draw: Callable[[], Tensor]) -> None:
        with torch.no_grad():
            values = local(draw()).cpu()
            mask, given = values == values.max(), local(given.detach()).cpu()
        in_backward = torch._C._current_graph_task_id() != -1
        # Dropout of channels draws once for each.
        is_by_channel = mask.ndim > 2 and bool((mask.flatten(2).diff() == 0).all())
        elements = mask.shape[:2].numel() if is_by_channel else mask.numel()
        draws.append(Draw(rate, elements, checksum(given), checksum(mask), in_backward))

    with calls_without_effect(record):
        yield draws


class DropoutMasks:
    def __init__(self, context: RankContext) -> None:
        self._context, self._rates = context, _rates_of_the_plain_model(context)
        self._earlier: set[int] = set()
        self.last: tuple[int, ...] = ()
        context.trace.required.add(("dropout rates", ""))
        context.trace.notes.append("dropout's masks were drawn and judged, but not applied")

    @contextlib.contextmanager
    def judged(self, engine: Engine, moment: Moment, trains: bool = True) -> Iterator[None]:
        with _recorded() as draws:
            yield
        own = RankDraws(engine.placement.data_rank, frozenset(engine.modules), draws)
        ranks, rank = from_all_ranks(own), self._context.env.rank
        figures = [rate_figure(ranks, self._rates[trains])]
        if trains:
            figures += mask_figures(own, ranks[:rank], self._earlier)
            self._earlier |= own.masks
            self.last = tuple(draw.mask for draw in own.forward)
        self._context.trace.figures.append((moment, figures))


def _rates_of_the_plain_model(context: RankContext) -> dict[bool, set[float]]:
    """By whether it trains."""
    model, device = context.model, context.env.device
    still = Specimen(model, model.build(0), device).loss()
    specimen = Specimen(model, model.build(0, keep_dropout=True), device)
    with _recorded() as draws:
        loss = specimen.loss()
    if not (in_training := {draw.rate for draw in draws}):
        raise CannotJudge("the model calls none of torch's dropout functions: leave out --dropout")
    if not torch.equal(loss, still):
        raise CannotJudge("the model draws some masks by itself, which cannot be judged")
    specimen.module.eval()
    with _recorded() as draws, torch.no_grad():
        if context.traits.evaluates:
            specimen.loss()
    return {True: in_training, False: {draw.rate for draw in draws}}
