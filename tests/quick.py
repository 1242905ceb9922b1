"""`--quick`, which `make quick` passes: runs only the tests that start no other Python.

A new Python spends seconds on its imports, and so do the ranks' servers. No list or marker says
which tests start one. Every test begins, and it is skipped at the moment when it would do so.
"""

import os
import re
import sys

import pytest

REASON = "it starts another Python, which --quick leaves out"
# In a program's path or in a line for the shell.
PYTHON = re.compile(r"(^|[\s/])(python[\d.]*|torchrun)['\"]?(\s|$)")


class OnlyInThisProcess:
    def __init__(self):
        self._is_in_a_test = False
        self._was_stopped = False
        sys.addaudithook(self._stop_a_new_python)

    def _stop_a_new_python(self, event, arguments):
        if event != "subprocess.Popen" or not self._is_in_a_test:
            return
        words = arguments[1]
        if any(PYTHON.search(os.fsdecode(word)) for word in words):
            self._was_stopped = True
            pytest.skip(REASON)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        self._is_in_a_test = True
        self._was_stopped = False
        try:
            return (yield)
        finally:
            self._is_in_a_test = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        """The code under test may catch the skip, as an inner pytest run does."""
        report = yield
        if self._was_stopped and report.when == "call":
            report.outcome = "skipped"
            report.longrepr = (str(item.path), item.location[1] + 1, REASON)
        return report
