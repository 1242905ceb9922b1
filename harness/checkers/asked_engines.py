"""The engine that a flag or a config asks for must be the one that ran."""

from collections.abc import Collection, Iterator, Mapping

from harness.checkers.base import Checker, Doubt, Result
from harness.events.steps import Step


class AskedEngines(Checker):
    subject = "which engine ran"
    events = (Step,)

    def feed(self, step: Step) -> Iterator[Result]:
        if step.number > 1 and not step.resumes:
            return
        process = step.process
        ran = [*process.engines, *(f"{axis} parallelism" for axis in axes_by_hand(step))]
        for engine, source in never_ran(process.asked_engines, ran).items():
            doubt = f"{source} asks for {engine}, but {engine_of(step)} ran"
            if process.world_size == 1:
                doubt += ", on one rank"
            if not (process.uses_cuda or self.context.is_emulated):
                doubt += ". Many libraries fall back so without a GPU: give --backend emulated"
            yield Doubt(doubt)


def engine_of(step: Step) -> str:
    return " and ".join(step.process.engines) or "plain torch"


def axes_by_hand(step: Step) -> list[str]:
    """The kinds of model parallelism that the ranks' tensors show, and that no engine names."""
    return [
        axis for axis in step.topology.groups[step.ranks[0]].axes if axis not in engine_of(step)
    ]


def never_ran(asked: Mapping[str, str], ran: Collection[str]) -> dict[str, str]:
    """`ran` has the names of layouts, such as "FSDP2 with tensor and pipeline parallelism"."""
    parts = [part for layout in ran for part in layout.split(" with ")]
    parts += [part.partition("-")[2] for part in parts]  # as in Megatron-FSDP
    parts += [f"{word.strip(',')} parallelism" for part in parts for word in part.split()[:-1]]
    return {
        engine: source
        for engine, source in asked.items()
        if not any(part.startswith(engine) for part in parts)
    }
