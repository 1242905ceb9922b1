"""What DeepSpeed keeps in globals, kept for one engine alone."""

import contextlib
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec

# Stage 3 replaces torch's linear for good, and the truth and DDP must not compute with that one.
_GLOBALS = (
    ("torch.nn.functional", "linear"),
    ("deepspeed.utils.groups", "mpu"),
    ("deepspeed.utils.groups", "_ZERO_PARAM_INTRA_PARALLEL_GROUP"),
    ("deepspeed.runtime.pipe.p2p", "_grid"),
    # Or one engine's autocast would give every later engine a GradScaler.
    ("deepspeed.runtime.torch_autocast", "TORCH_AUTOCAST_INITIALIZED"),
    ("deepspeed.runtime.torch_autocast", "TORCH_AUTOCAST_DTYPE"),
)


class ProcessState:
    def __init__(self) -> None:
        # No release has them all.
        places = [(import_module(module), name) for module, name in _GLOBALS if find_spec(module)]
        self._places = [(module, name) for module, name in places if hasattr(module, name)]
        self._put_away = [getattr(module, name) for module, name in self._places]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Inside, the globals are as this engine last left them. Outside, it never set them."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for index, (module, name) in enumerate(self._places):
            current = getattr(module, name)
            setattr(module, name, self._put_away[index])
            self._put_away[index] = current
