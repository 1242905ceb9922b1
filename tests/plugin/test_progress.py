import re

from pytest_shardcheck.progress import in_words, seconds_left

TESTS = """
import pytest

@pytest.mark.dist
@pytest.mark.parametrize("number", range(3))
def test_it(number, record_property):
    for kind in range(20):
        record_property("shardcheck.stand_in", f"the part of kind {kind}")
    assert number
"""


def test_a_run_says_how_far_it_is_and_keeps_its_summary_short(pytester):
    pytester.makepyfile(TESTS)
    pytester.makeconftest(
        "from pytest_shardcheck import progress\nprogress.SECONDS_BETWEEN_LINES = 0"
    )
    output = pytester.runpytest_subprocess("-m", "dist", timeout=120).stdout.str()
    assert re.findall(r"(?m)^(\d) of 3 done, 1 failed, .* left$", output) == ["1", "2"]
    assert "stand-ins: 20, which -v lists" in output
    assert (
        "of kind 19" in pytester.runpytest_subprocess("-m", "dist", "-v", timeout=120).stdout.str()
    )


def test_the_time_left_follows_what_each_test_took_before():
    assert seconds_left("abcd", "a", 10, {}) == 30
    assert seconds_left("abcd", "a", 10, {"a": 1, "b": 1, "c": 7, "gone": 50}) == 110
    assert [in_words(s) for s in (5, 170, 4000)] == [
        "under a minute",
        "about 3 min",
        "about 1 h 7 min",
    ]
