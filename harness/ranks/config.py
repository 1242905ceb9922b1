"""The run-wide settings that the pytest plugin and the command line fill in."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.ranks.source_modules import Preload

BACKENDS = ("auto", "nccl", "gloo", "emulated")
BACKEND_HELP = (
    "auto (the default) is nccl where there are GPUs, and gloo on the CPU where there are none; "
    "emulated takes the GPU code paths without a GPU"
)
MIB = 2**20
#: Seconds that stand in for every timeout while a rank is being debugged.
TIME_TO_DEBUG = 24 * 3600.0


@dataclass(slots=True)
class Settings:
    backend: str = "auto"
    #: Seconds for one call, not counting the start of its ranks.
    timeout: float = 300.0
    #: Never reuse ranks.
    fresh: bool = False
    #: Bytes that are kept of each of a rank's streams in one call, from its start and its end.
    output_limit: int = 8 * MIB
    #: Bytes that a warm rank may gain after its first call before it is replaced.
    growth_limit: int = 512 * MIB
    #: The rank whose debugger gets the terminal. No call times out then.
    debug_rank: int | None = None
    #: What the ranks of ``spawn`` have imported.
    spawn_preload: "Preload" = ()

    @contextmanager
    def overridden(self, **changes: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in changes}
        for name, value in changes.items():
            setattr(self, name, value)
        try:
            yield
        finally:
            for name, value in before.items():
                setattr(self, name, value)


settings = Settings()
