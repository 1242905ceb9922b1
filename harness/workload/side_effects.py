"""What a model's passes change besides its buffers. The judge would blame that on the engine."""

import torch
from torch import Tensor

from harness.judge.tensors import identical
from harness.workload.out_of_memory import stop_if_out_of_memory
from harness.workload.specimen import Specimen

MOST_PASSES, FEWEST_PASSES, ELEMENTS_PASSED = 32, 3, 2**22


def evaluates(specimen: Specimen) -> bool:
    """Whether it gives a loss in evaluation mode, and changes no buffer there."""
    before = [buffer.clone() for buffer in specimen.module.buffers()]
    try:
        with torch.no_grad():
            specimen.module.eval()
            specimen.loss(afresh=False).item()
    except Exception as error:  # many models return predictions there, which no criterion takes
        stop_if_out_of_memory(error, "evaluating the model")
        return False
    finally:
        specimen.module.train()
    return same_tensors(list(specimen.module.buffers()), before)


def remembers(specimen: Specimen, first_loss: Tensor) -> bool:
    """Whether the same weights, buffers and batch give another loss later."""
    passes = specimen.passes_within(ELEMENTS_PASSED, FEWEST_PASSES, MOST_PASSES)
    losses = {repr(specimen.loss().item()) for _ in range(passes)}
    return losses != {repr(first_loss.item())}


def rewritten(specimen: Specimen, weights: dict[str, Tensor]) -> tuple[str, ...]:
    """The parameters that are no longer these."""
    now = specimen.module.named_parameters()
    return tuple(n for n, p in now if n in weights and not identical(p.detach().cpu(), weights[n]))


def same_tensors(ours: list[Tensor], theirs: list[Tensor]) -> bool:
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))
