"""The `shardcheck` command: one file a subcommand, thin, on top of the checks."""
