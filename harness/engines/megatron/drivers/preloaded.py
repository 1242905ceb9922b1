"""Importing this imports Megatron-Core without its many warnings that Apex is missing."""

import warnings

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import megatron.core.models.gpt
    import megatron.core.optimizer  # noqa: F401
