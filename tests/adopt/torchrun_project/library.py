import os

IMPORTED_BY = os.getpid()
