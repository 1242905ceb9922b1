"""Judges unmodified training commands: `shardcheck compare`."""
