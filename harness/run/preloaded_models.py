"""Importing this imports what the built-in models need, so that a forkserver does it for all."""

import contextlib

from components_to_test.registry import non_distributed_component_funcs

for function in non_distributed_component_funcs:
    with contextlib.suppress(Exception):  # such a model's own cases skip or fail, and say why
        function()
