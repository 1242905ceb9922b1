import pytest

from harness.ranks import settings


@pytest.fixture(autouse=True)
def on_emulated_gpus():
    with settings.overridden(backend="emulated", timeout=120):
        yield
