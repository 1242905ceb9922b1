"""Importing this does for all ranks what DeepSpeed would do on each, in its first `initialize`."""

import contextlib

# It calls torch.compile, which takes two seconds to import. Older releases have no Muon.
with contextlib.suppress(ImportError):
    import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401
