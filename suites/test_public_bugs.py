"""`compare` catches each reproduced public bug, and accepts the script once it is mended.

These tests belong to the nightly tier. In the others, conftest.py leaves this file out.
"""

import pytest

from suites.public_bugs import PublicBug, public_bugs


@pytest.mark.dist
@pytest.mark.parametrize("bug", public_bugs(), ids=lambda bug: bug.name)
def test_public_bug(bug: PublicBug) -> None:
    if reason := bug.why_unavailable():
        pytest.skip(reason)
    wrong = bug.judge_wrong()
    if bug.doubt:
        assert not wrong.is_sound, wrong.message
        assert bug.doubt in wrong.message
    else:
        expected = f"expected {bug.quantity} first ({bug.url})"
        assert bug.is_caught_by(wrong), f"{expected}:\n{wrong.message}"
    right = bug.judge_right()
    assert right.is_sound, right.message
