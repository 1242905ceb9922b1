from pathlib import Path

import pytest

# What the engines warn of, such as a deprecated call into torch. A test's own output keeps it.
_QUIET = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning"
)


def pytest_itemcollected(item: pytest.Item) -> None:
    if Path(__file__).parent in item.path.parents:
        item.add_marker(_QUIET, append=False)


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """pytest does not ask about a file that is named on its command line, so that one runs."""
    names = ("public_bugs", "layouts", "several_machines")
    nightly = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    if collection_path in nightly and config.getoption("dist_tier") != "nightly":
        return True
    return None
