"""A user's own DeepSpeed config, as part of a case."""
