"""DeepSpeed's own CPU accelerator, with fp16 allowed and every collective left to gloo."""

import importlib

from harness.engines.standins import stand_in


@stand_in("DeepSpeed's CPU accelerator, with fp16 and without shared-memory collectives")
def install() -> None:
    from deepspeed.accelerator import set_accelerator
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    # Chosen here because DeepSpeed picks a GPU wherever it sees one, even for ranks on gloo.
    accelerator = CPU_Accelerator()
    # DeepSpeed asks for fp16 instructions, but torch computes in fp16 on any CPU.
    accelerator.is_fp16_supported = lambda: True
    set_accelerator(accelerator)
    # The optional shared-memory all-reduce is slow to compile, and a killed build leaves a lock.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # type: ignore[attr-defined]
