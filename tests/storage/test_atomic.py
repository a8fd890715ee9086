import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from merlin.loader.storage.atomic import atomic_path, read_steadily
from merlin.loader.storage.manifest import MANIFEST, matches, read_manifest, seal
from merlin.loader.storage.owners import new_owner
from tests.storage.killing import check_every_kill, without_exchange


def test_a_folder_replaces_the_old_one_only_when_it_is_complete(tmp_path):
    for name in ("old", "new"):
        with atomic_path(tmp_path / "result") as draft:
            draft.mkdir()
            (draft / name).touch()
            assert not (tmp_path / "result" / name).exists()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["new", "result"]


def test_a_failure_keeps_the_old_file_and_leaves_nothing(tmp_path):
    (target := tmp_path / "result").write_text("old")

    def fail():
        with atomic_path(target) as draft:
            draft.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def publish(target, text):
    with atomic_path(target) as draft:
        draft.mkdir()
        for name in "ab":
            (draft / name).write_text(text)
        seal(draft, {"format": "test", "version": 1})


def read(target):
    def checked():
        files = read_manifest(target / MANIFEST, "test", 1)["files"]
        contents = [(target / name).read_bytes() for name in files]
        if not all(
            matches(one, [held]) for one, held in zip(files.values(), contents, strict=True)
        ):
            raise ValueError("damaged")
        return contents

    return read_steadily(target, checked)


@pytest.fixture(params=["one exchange", "two renames"])
def target(request, monkeypatch, tmp_path):
    if request.param == "two renames":
        without_exchange(monkeypatch)
    return tmp_path / "result"


def test_a_kill_at_any_point_leaves_the_old_folder_or_the_new(target):
    saves = (partial(publish, target, text) for text in ("old", "new"))
    check_every_kill(*saves, partial(read, target), target.parent)


def test_writers_at_once_all_succeed_and_a_reader_gets_one_whole_result(target):
    publish(target, "0")
    with ThreadPoolExecutor(3) as pool:
        writes = [pool.submit(publish, target, str(number)) for number in range(30)]
        while not writes[-1].done():
            assert len(set(read(target))) == 1
        for write in writes:
            write.result()
    assert os.listdir(target.parent) == ["result"]


def test_a_failure_between_two_renames_puts_the_old_folder_back(tmp_path, monkeypatch):
    publish(target := tmp_path / "result", "old")
    without_exchange(monkeypatch)
    replace, interrupts = os.replace, [KeyboardInterrupt]

    def interrupted(source, destination):
        if interrupts and not target.exists():
            raise interrupts.pop()
        replace(source, destination)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        publish(target, "new")
    assert read(target) == [b"old", b"old"]


@pytest.mark.parametrize(
    "owner", ["0123abcd-1-0123abcd", "k3_x9a0z", pytest.param(new_owner(), id="this process")]
)
def test_a_draft_that_may_be_alive_stays_until_it_has_been_idle_for_a_day(owner, tmp_path):
    (draft := tmp_path / f".result.{owner}.partial").mkdir()
    (other := tmp_path / ".result.mine.partial").mkdir()
    (draft / "part").touch()
    for idle in (other, draft, draft / "part"):
        publish(tmp_path / "result", "")
        assert draft.exists()
        os.utime(idle, (0, time.time() - 25 * 3600))
    publish(tmp_path / "result", "")
    assert sorted(os.listdir(tmp_path)) == [other.name, "result"]
