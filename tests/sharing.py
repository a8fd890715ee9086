"""Shares the files between two workers, so that what is slow to start is started only once."""

import re
from collections import Counter
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
# One worker runs the files that match, in this order. It compiles the kernels for both, forks while
# its memory is still small, and is alone in starting the server of `processes.py`.
_TOGETHER = (
    r"samples\.main\(\)",
    r"tests\.storage\.killing",
    r"num_workers|os\.fork",
    r"tests\.processes|import processes|in_processes|lightning|transformers",
)


@cache
def _turn(file):
    text = (ROOT / file).read_text()
    return next((turn for turn, one in enumerate(_TOGETHER) if re.search(one, text)), None)


def share_of(test):
    """Tests of the same share run on the same worker. The sharded tables need few kernels."""
    file = test.split("::")[0]
    if _turn(file) is not None:
        return "processes"
    return "sharded" if file.startswith("tests/sharded/") else file


def put_in_order(items):
    """Long shares first, so that workers end together. A heavy file may have but one test."""
    lengths = Counter(share_of(item.nodeid) for item in items)
    heavy = {share_of(item.nodeid) for item in items if item.get_closest_marker("heavy")}

    def place(item):
        share, file = share_of(item.nodeid), item.nodeid.split("::")[0]
        length = lengths[share] + 30 * (share in heavy)
        grows_memory = file.startswith(("tests/device/", "tests/sharded/"))
        return share != "processes", -length, share, grows_memory, _turn(file), file

    items.sort(key=place)
