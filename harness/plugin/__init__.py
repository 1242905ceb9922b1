"""The pytest plugin. It imports no torch until a dist test runs."""

import pytest

pytest_plugins = [
    "harness.plugin.options",
    "harness.plugin.many_nodes",
    "harness.plugin.marker",
    "harness.plugin.running",
    "harness.plugin.selection",
    "harness.plugin.summary",
    "harness.plugin.cases",
    "harness.plugin.results",
    "harness.plugin.backend",  # last, so that it is configured before a user's models are read
]
# They import each other, and pytest warns of a plugin that was imported before it was named.
pytest.register_assert_rewrite(*pytest_plugins)
