"""Training scripts as users write them, for `shardcheck compare` to judge."""
