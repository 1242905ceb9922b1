"""Holds a command's recording to itself and to its baseline's. One file a quantity."""
