import shlex

import pytest

from harness.cli.main import main


@pytest.fixture
def shardcheck(capsys):
    def run(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run
