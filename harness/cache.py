"""Where shardcheck keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "shardcheck"
    )
