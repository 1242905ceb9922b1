"""Read the state of a live model and optimizer, whoever built them."""
