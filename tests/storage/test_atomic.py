import pytest

from merlin.loader.storage.atomic import atomic_path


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
