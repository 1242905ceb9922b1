"""What every pytest run loads: flags, the marker, fixtures and the summary.

It imports `harness` only once a run uses it, since a project may have a module of that name.
PYTEST_DONT_REWRITE, or pytest warns when this was imported before it.
"""

import pytest

pytest_plugins = [
    "pytest_shardcheck.options",
    "pytest_shardcheck.marker",
    "pytest_shardcheck.loading",
    "pytest_shardcheck.fixtures",
    "pytest_shardcheck.summary",
    "pytest_shardcheck.progress",
]
# They import each other, and pytest warns of a plugin that was imported before it was named.
pytest.register_assert_rewrite(*pytest_plugins)
