"""Which release of a library is installed, and what it has."""

import functools
import importlib.metadata
import importlib.util
import json
import pkgutil
from importlib.machinery import ModuleSpec
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname


def find_library(library: str) -> ModuleSpec | None:
    """It may lie in a namespace package, as megatron.core does."""
    try:
        return importlib.util.find_spec(library)
    except ModuleNotFoundError:
        return None


@functools.cache
def library_version(library: str) -> str:
    """Of the copy that ranks will import. A bare checkout has none, and is named by its path."""
    spec = find_library(library)
    if spec is None or spec.origin is None:
        return "not installed"
    package = Path(spec.origin).parent
    for release in importlib.metadata.distributions(name=library):
        if package.parents[library.count(".")].resolve() in _folders_of(release):
            return release.version
    return f"from {package}"


@functools.cache
def mentions(library: str, pattern: str, name: str) -> bool:
    """Whether one of these files of its source has the name. It is not imported."""
    spec = find_library(library)
    files = Path(spec.origin).parent.glob(pattern) if spec and spec.origin else ()
    return any(name in file.read_text(encoding="utf-8") for file in files)


@functools.cache
def has_name(name: str) -> bool:
    """It imports what the dotted name needs."""
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return False
    return True


def _folders_of(release: importlib.metadata.Distribution) -> list[Path]:
    """In which its package may lie. An editable one's is in the checkout that was installed."""
    origin = json.loads(release.read_text("direct_url.json") or "{}")
    if not origin.get("dir_info", {}).get("editable"):
        return [Path(str(release.locate_file(""))).resolve()]
    checkout = Path(url2pathname(urlparse(origin["url"]).path)).resolve()
    return [checkout / folder for folder in ("", "src", "lib", "python")]
