from pathlib import Path

import pytest

# What the engines warn of, such as a deprecated call into torch. A test's own output keeps it.
_QUIET = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning"
)


def pytest_itemcollected(item: pytest.Item) -> None:
    if Path(__file__).parent in item.path.parents:
        item.add_marker(_QUIET, append=False)
