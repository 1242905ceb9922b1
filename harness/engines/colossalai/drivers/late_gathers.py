"""Under `overlap_allgather`, new weights arrive only when the engine itself waits for them.

Reading its state between steps has to wait for them, which would hide a wait that the engine lacks.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


class _Arrival:
    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter
        self._weights: Tensor | None = parameter.data.clone()

    def wait(self) -> None:
        if self._weights is not None:
            self._parameter.data.copy_(self._weights)
            self._weights = None


class LateGathers:
    def __init__(self, parameters: Iterable[Any]) -> None:
        self._parameters = list(parameters)
        self._before_step: list[Tensor] = []

    def before_step(self) -> None:
        self._before_step = [parameter.data.clone() for parameter in self._parameters]

    def withhold(self) -> None:
        """Before any call of the engine's."""
        for parameter, stale in zip(self._parameters, self._before_step, strict=False):
            if handle := getattr(parameter, "_all_gather_handle", None):
                handle.wait()
                parameter._all_gather_handle = _Arrival(parameter)
                parameter.data.copy_(stale)
