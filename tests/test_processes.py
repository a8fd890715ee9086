"""Many tests assert only within the processes that they start, so a failure must get out."""

import pytest

from tests.processes import run

pytestmark = pytest.mark.heavy
ONE_FAILS = """
import os, signal
if os.environ["RANK"] == "1":
    raise ValueError("the reason")
signal.pause()
"""


def test_one_rank_fails_the_job_with_its_message_while_another_waits():
    with pytest.raises(AssertionError, match="ValueError: the reason"):
        run("-c", ONE_FAILS, size=2)
