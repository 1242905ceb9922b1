"""The part of the pytest plugin that `pytest_shardcheck` loads when a run uses it.

It imports no torch until a dist test runs.
PYTEST_DONT_REWRITE, or pytest warns when a suite has imported this before it.
"""

import pytest

pytest_plugins = [
    "pytest_shardcheck",
    "harness.plugin.settings",
    "harness.plugin.many_nodes",
    "harness.plugin.running",
    "harness.adopt.plugin",
    "harness.adopt.colossalai_tests",
    "harness.plugin.cases",
    "harness.plugin.races",
    "harness.plugin.results",
    "harness.plugin.backend",  # last, so that it is configured before a user's models are read
]
# They import each other, and pytest warns of a plugin that was imported before it was named.
pytest.register_assert_rewrite(*pytest_plugins)
