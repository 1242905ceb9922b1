"""The engines: what each declares, how its state is read, and how it is driven."""
