"""A small sharding library: a vocabulary-parallel loss, and ZeRO stage 1."""
