"""Skips a suite whose library is missing, with the command that installs it."""

import pytest

from harness.engines.catalog import engine_class, why_unavailable

_AN_ENGINE_OF = {"colossalai": "colossalai-zero"}


def needs(library: str) -> pytest.MarkDecorator:
    reason = why_unavailable(engine_class(_AN_ENGINE_OF.get(library, library)))
    return pytest.mark.skipif(reason is not None, reason=reason or "")
