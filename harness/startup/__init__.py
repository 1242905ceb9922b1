"""What a Python runs as it starts, with this folder on its PYTHONPATH."""

import os

FOLDER = os.path.dirname(__file__)


def python_path() -> str:
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join([FOLDER, *(entry for entry in others if entry and entry != FOLDER)])
