"""Estimates what a comparison will write, before it has written anything."""

import math
import shutil

from harness.engines.layouts import Layout, Unreadable
from harness.events import sketch
from harness.judge.slices import Slice
from harness.scripts.folder import Plan, RunFolder

GIB = 2**30


def require_room(
    folder: RunFolder, plan: Plan, layouts: list[Layout], keeps_gradients: bool
) -> None:
    need = sum(_bytes_for(layout, plan, keeps_gradients) for layout in layouts)
    free = shutil.disk_usage(folder.path).free
    if need > free:
        raise Unreadable(
            f"the disk is too full: {plan.steps} steps need about {need / GIB:,.1f} GiB in "
            f"{folder.path.parents[1]}, which has {free / GIB:,.1f} GiB free: "
            "lower --steps, or set TMPDIR"
        )
    folder.tell("steps_that_fit", str(plan.steps * free // max(need, 1)))
    folder.tell("disk", f"{need / GIB:,.1f} GiB" if need > GIB / 10 else "")


def _bytes_for(layout: Layout, plan: Plan, keeps_gradients: bool) -> int:
    reader, need = layout.reader, 0.0
    frozen = {name for name, parameter in reader.parameters.items() if not parameter.requires_grad}
    first_names = reader.first_names()
    for name, held in reader.working_weights().items():
        if first_names.get(name, name) != name:  # it is tied to another
            continue
        region, values, _ = Slice.of(held)
        per_element: float = values.element_size()
        if name not in frozen:
            per_element = _bytes_per_trained(
                region.shape, values.element_size(), plan, keeps_gradients
            )
        need += math.prod(region.shape) * per_element
    return round(need)


def _bytes_per_trained(
    shape: tuple[int, ...], working_size: int, plan: Plan, keeps_gradients: bool
) -> float:
    master_size = max(working_size, 4)
    sketch_size = master_size if sketch.is_its_own_sketch(shape) else 4 / sketch.ROWS
    # The gradient is sketched in each run, and so are working weights that are not the masters.
    in_each_step = master_size + (plan.gradient_runs + 1) * sketch_size
    once = master_size + working_size  # the weights that it starts from
    if plan.gradient_runs > 1:  # a baseline may draw other ones, twice
        once += 2 * master_size
    if keeps_gradients:
        in_each_step += master_size
        once += 2 * master_size  # the optimizer's state, after a resume
    return plan.steps * in_each_step + once
