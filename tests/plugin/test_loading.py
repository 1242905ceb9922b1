"""A project that uses nothing of ours is left alone, even with a `harness` of its own."""

import pytest

from harness.ranks.config import BACKENDS, Settings
from pytest_shardcheck.options import _FLAGS

OWN_HARNESS = "import pytest\nfrom harness import answer\n{}\ndef test_it(): assert answer == 42\n"


def run(pytester, *flags):
    return pytester.runpytest_subprocess("-p", "pytest_shardcheck", *flags, timeout=300)


@pytest.mark.parametrize(
    ("marker", "flags"),
    [("", []), ("@pytest.mark.dist", ["-m", "dist"]), ("@pytest.mark.dist", ["-m", "dist", "-n1"])],
)
def test_a_projects_own_harness(pytester, marker, flags):
    files = {"tests/harness": "answer = 42", "tests/test_it": OWN_HARNESS.format(marker)}
    pytester.makepyfile(**files)
    result = run(pytester, "-W", "error", *flags)
    result.assert_outcomes(passed=1)
    assert result.ret == 0


def test_a_body_never_runs_without_its_ranks(pytester):
    test = OWN_HARNESS.format("@pytest.mark.dist(world_size=2)")
    pytester.makepyfile(**{"tests/harness": "answer = 42", "tests/test_it": test})
    result = run(pytester)
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*tests/harness.py hides shardcheck's package*"])


def test_a_plain_run_imports_nothing_of_ours(pytester):
    pytester.makepyfile("def test_it(): pass")
    pytester.makeconftest("""
        import sys
        def pytest_unconfigure():
            print("loaded:", sorted({"harness", "torch"} & sys.modules.keys()))
    """)
    run(pytester).stdout.fnmatch_lines(["loaded: []"])


@pytest.mark.parametrize("flags", [[], ["-n1"]])
@pytest.mark.usefixtures("warm_start")
def test_a_marker_alone_brings_the_ranks(pytester, flags):
    pytester.makepyfile("""
        import pytest
        @pytest.mark.dist(world_size=[2])
        def test_it(dist_env): assert dist_env.world_size == 2
    """)
    run(pytester, *flags).stdout.fnmatch_lines(["dist tests: 1 passed"])


def test_the_flags_repeat_what_they_cannot_import():
    assert _FLAGS["--dist-backend"]["choices"] == BACKENDS
    assert f"(default: {Settings().timeout:g})" in _FLAGS["--dist-timeout"]["help"]
