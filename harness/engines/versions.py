"""Which release of a library is installed."""

import functools
import importlib.metadata
import importlib.util
from pathlib import Path


@functools.cache
def library_version(library: str) -> str:
    """Of the copy that ranks will import. A bare checkout has none, and is named by its path."""
    spec = importlib.util.find_spec(library)
    if spec is None or spec.origin is None:
        return "not installed"
    package = Path(spec.origin).parent
    for release in importlib.metadata.distributions(name=library):
        editable = "editable" in (release.read_text("direct_url.json") or "")
        if editable or Path(str(release.locate_file(""))).resolve() == package.parent.resolve():
            return release.version
    return f"from {package}"
