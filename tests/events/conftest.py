import functools

import pytest

from merlin.loader.events import cached_files, lists, sorting, windows


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The folder of sorted events, which is the test's own."""
    pytest.importorskip("duckdb")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "merlin-loader" / "events"


@pytest.fixture
def tiny_groups(monkeypatch):
    """Has a few dozen rows cross every seam that billions would: parts, groups and pieces."""
    monkeypatch.setattr(sorting, "_PART_ROWS", 48)
    monkeypatch.setattr(sorting, "_TASK_ROWS", 30)
    monkeypatch.setattr(sorting, "_GROUP_ROWS", 8)
    monkeypatch.setattr(sorting, "_READ_BYTES", 500)
    monkeypatch.setattr(windows, "_TASK_GROUPS", 3)
    monkeypatch.setattr(lists, "_GROUP_BYTES", 150)


@pytest.fixture
def read_once(monkeypatch):
    """Tiny groups are read thousands of times. Not for a test that changes or removes the cache."""
    read = functools.cache(cached_files._CachedFile.read)
    monkeypatch.setattr(
        cached_files._CachedFile, "read", lambda file, group, names: read(file, group, (*names,))
    )


@pytest.fixture(params=["kernel", "duckdb"])
def either_sort(request, monkeypatch):
    """Runs a test again as if no part fitted in memory."""
    if request.param == "duckdb":
        monkeypatch.setattr(sorting, "_COPIES", 2**40)
