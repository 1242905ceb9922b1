"""One adapter a file, behind the protocol in `protocol.py`. `catalog.py` finds them by name."""
