"""Estimates what a comparison will write, before it has written anything."""

import math
import shutil

from harness.engines.layouts import Layout
from harness.judge.slices import Slice
from harness.scripts.folder import Plan, RunFolder
from harness.scripts.watching.patching import Unreadable

GIB = 2**30


def require_room(folder: RunFolder, plan: Plan, layouts: list[Layout]) -> None:
    need = sum(_bytes_for(layout, plan) for layout in layouts)
    free = shutil.disk_usage(folder.path).free
    if need > free:
        raise Unreadable(
            f"the disk is too full: {plan.steps} steps need about {need / GIB:,.1f} GiB in "
            f"{folder.path.parents[1]}, which has {free / GIB:,.1f} GiB free: "
            "lower --steps, or set TMPDIR"
        )
    folder.tell("steps_that_fit", str(plan.steps * free // max(need, 1)))
    folder.tell("disk", f"{need / GIB:,.1f} GiB" if need > GIB / 10 else "")


def _bytes_for(layout: Layout, plan: Plan) -> int:
    frozen = {name for name, p in layout.reader.parameters.items() if not p.requires_grad}
    # Masters in each step, gradients in each run, and once the optimizer's state after a resume.
    copies = plan.steps + 1 + plan.steps * plan.gradient_runs + 2
    need = 0
    for name, held in layout.reader.working_weights().items():
        region, values, _ = Slice.of(held)
        elements, size = math.prod(region.shape), values.element_size()
        if name in frozen:
            need += elements * size
        elif name in layout.reader.parameters or layout.engine == "FSDP":  # or it is tied
            is_a_copy = size < 4 or layout.engine not in ("", "DDP")
            need += elements * (max(size, 4) * copies + size * plan.steps * is_a_copy)
    return need
