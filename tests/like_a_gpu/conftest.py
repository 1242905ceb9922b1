"""What CUDA and NCCL do. These tests run on real GPUs if there are any, and else on emulated ones.

`make gpu-check` runs them first, so one run on a GPU shows whether the emulation is true.
"""

import pytest

from harness.ranks import settings
from harness.ranks.devices import gpu_names


@pytest.fixture(autouse=True)
def on_gpus():
    are_real = settings.backend != "emulated" and bool(gpu_names())
    with settings.overridden(backend="nccl" if are_real else "emulated", timeout=60):
        yield
