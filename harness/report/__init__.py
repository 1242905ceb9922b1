"""One self-contained page of a set of results."""
