"""Refuses a mistyped model before torch is imported, which importing the registry does."""

import importlib.util
import re
import sys
from pathlib import Path

from harness.case import require_known

_PACKAGE = "components_to_test"


def built_in_names() -> list[str]:
    spec = importlib.util.find_spec(_PACKAGE)
    assert spec
    assert spec.origin
    sources = (file.read_text("utf-8") for file in Path(spec.origin).parent.glob("*.py"))
    return sorted(re.findall(r'(?m)^@\w+\.register\(name="(\w+)"\)', "\n".join(sources)))


def require_plausible(name: str) -> None:
    """Once the registry is imported, users may have added to it."""
    if ":" not in name and not name.endswith(".py") and _PACKAGE not in sys.modules:
        require_known("model", name, built_in_names())
