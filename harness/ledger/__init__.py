"""Known engine bugs, with the built-in ones in `entries/`."""
