"""Which of a baseline's weights came from `load_state_dict`."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from harness.emulated import races
from harness.engines.reader import local
from harness.judge.slices import plain
from harness.scripts.blobs import digest_of
from harness.scripts.watching.models import Model
from harness.scripts.watching.patching import around


class Loads:
    """It keeps digests, since a script may draw a layer anew after it has loaded it."""

    def __init__(self) -> None:
        self._digests = weakref.WeakKeyDictionary[nn.Module, dict[str, str]]()

        @around(nn.Module, "_load_from_state_dict")
        def load(
            original: Callable[..., None],
            module: nn.Module,
            state: Mapping[str, Tensor],
            prefix: str,
            *args: Any,
            **kwargs: Any,
        ) -> None:
            original(module, state, prefix, *args, **kwargs)
            for name, weights in module._parameters.items():
                if weights is not None and prefix + name in state and not weights.is_meta:
                    with races.unwatched():
                        digest = digest_of(plain(local(weights)))
                    self._digests.setdefault(module, {})[name] = digest

    def digests_in(self, model: Model) -> dict[str, str]:
        """By the name of each parameter that was loaded, its digest then."""
        return {
            model.name_of(f"{path}.{name}".lstrip(".")): digest
            for path, module in model.root.named_modules()
            for name, digest in self._digests.get(module, {}).items()
        }
