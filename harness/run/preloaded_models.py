"""Importing this imports what the built-in models need, so that a forkserver does it for all."""

import sys

from components_to_test.registry import non_distributed_component_funcs


def _forget_orphans() -> None:
    """A package whose import failed leaves its modules, and imported anew it would lack them."""
    for name in [name for name in sys.modules if name.partition(".")[0] not in sys.modules]:
        del sys.modules[name]


some_failed = False
for function in non_distributed_component_funcs:
    try:
        function()
    except Exception:  # such a model's own cases skip or fail, and say why
        some_failed = True
if some_failed:
    _forget_orphans()
