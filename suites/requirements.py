"""What a suite needs of a library: that it is installed, and that its ranks have imported it."""

import pytest

from harness.engines.catalog import engine_class, why_unavailable
from harness.run.imports import for_the_matrix

_AN_ENGINE_OF = {"colossalai": "colossalai-zero"}


def needs(library: str) -> pytest.MarkDecorator:
    reason = why_unavailable(engine_class(_AN_ENGINE_OF.get(library, library)))
    return pytest.mark.skipif(reason is not None, reason=reason or "")


def engine_preload(engine: str) -> tuple[str, ...]:
    """For a marker's `preload`, so that a suite's ranks fork from the engine's own server."""
    return for_the_matrix(engine_class(engine).preload)
