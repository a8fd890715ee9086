import json
import os
import resource
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from merlin.loader.errors import UsageWarning
from merlin.loader.sharded import (
    Adagrad,
    Adam,
    FeatureConfig,
    ShardedEmbedding,
    TableConfig,
    checkpoint,
)
from merlin.loader.sharded.checkpoint.folder import MARK
from merlin.loader.sharded.layouts import intersect
from merlin.loader.storage.manifest import MANIFEST
from tests.sharded.cases import (
    IDS,
    USER,
    VIDEO,
    assert_close,
    one_feature,
    state,
    tpu_features,
    train,
    with_ids,
)
from tests.storage.killing import check_every_kill

EVERY_ROW = IDS | {"watched": np.arange(8).reshape(4, 2), "friends": np.arange(16).reshape(4, 4)}


def trained(engine=ShardedEmbedding, sharding="mod", shards=3, steps=2):
    sharded = engine(tpu_features(sharding), Adam(0.1), shards)
    for _ in range(steps):
        train(sharded, EVERY_ROW)
    return sharded


def loaded(folder):
    sharded = trained(steps=0)
    sharded.load(folder)
    return state(sharded)


@pytest.mark.parametrize("saved_as", [("mod", 3), ("div", 4)])
def test_training_resumes_on_any_layout(engine, shards, sharding, saved_as, tmp_path):
    original, restored = trained(ShardedEmbedding, *saved_as), trained(engine, sharding, shards, 0)
    original.save(tmp_path)
    restored.load(tmp_path)
    assert_close(state(restored), state(original), 0)
    assert train(restored, IDS) == pytest.approx(train(original, IDS))
    assert_close(state(restored), state(original))


def test_what_any_engine_saves_loads_in_the_numpy_engine(engine, sharding, tmp_path):
    original = trained(engine, sharding)
    original.save(tmp_path)
    assert_close(loaded(tmp_path), state(original), 0)


def test_version_1_still_opens(engine):
    sharded = engine(one_feature(np.zeros((8, 4))), Adagrad(), 3)
    sharded.load(Path(__file__).with_name("version_1"))
    gradient = np.zeros((8, 4))
    gradient[[1, 6]] = 3
    expected = {"weights": VIDEO - gradient / 5, "accumulators": 16 + gradient**2}
    assert_close(state(sharded, ["table"]), {"step": 1, "table": expected})


def test_version_2_still_opens_by_id(engine):
    """It holds steps 1 and 2, of which each gave the ids "b" and "g" a gradient of 3."""
    sharded = engine(with_ids(list("gfedcba"), initializer=0), Adagrad(rowwise=True), 3)
    rows = [6, 5, 4, 3, 2, 1, 0, 7]
    touched = np.isin(rows, [1, 6])[:, None]
    for step, change, squares in [(1, 3 / 5, 9), (None, 3 / 5 + 3 / 34**0.5, 18)]:
        sharded.load(Path(__file__).with_name("version_2"), step=step)
        arrays = {"weights": VIDEO[rows] - change * touched, "accumulators": 16 + squares * touched}
        assert_close(state(sharded, ["table"]), {"step": step or 2, "table": arrays})


def test_the_latest_checkpoints_are_kept_and_a_step_picks_one(engine, tmp_path):
    sharded, states = trained(engine, shards=2, steps=0), {}
    for step in range(1, 5):
        train(sharded, IDS)
        sharded.save(tmp_path, keep=3)
        states[step] = state(sharded)
    sharded.save(tmp_path, keep=3)  # The same step again replaces itself, and no other.
    assert sorted(os.listdir(tmp_path)) == ["save-1", "save-2", "save-4", "sharded-tables.json"]
    for step in (2, None, 3):
        sharded.load(tmp_path, step=step)
        assert_close(state(sharded), states[step or 4], 0)
    with pytest.raises(ValueError, match=r"no checkpoint of step 1, only of \[4, 3, 2\]"):
        sharded.load(tmp_path, step=1)
    with pytest.raises(ValueError, match="keep"):
        sharded.save(tmp_path, keep=0)
    sharded.save(tmp_path, keep=1)
    assert sorted(os.listdir(tmp_path)) == ["save-5", "sharded-tables.json"]


def test_other_tables_at_the_same_step_do_not_replace_a_kept_checkpoint(tmp_path):
    for day in (1, 2, 3):
        ShardedEmbedding(with_ids([day], initializer=day)).save(tmp_path, keep=3)
    sharded = ShardedEmbedding(with_ids([]))
    for folder, step, day in [("", 0, 3), ("save-0", None, 1), ("save-1", 0, 2)]:
        sharded.load(tmp_path / folder, strict=False, step=step)
        assert (sharded.weights("table") == day).all()
    with pytest.raises(FileNotFoundError, match="no finished checkpoint"):
        sharded.load(tmp_path / "save-3")


def test_tables_that_have_overflowed_never_replace_the_last_good_checkpoint(tmp_path):
    sharded = ShardedEmbedding(one_feature(), Adam(0.1), 2)
    sharded.save(tmp_path)
    for _ in range(3):
        sharded.apply_gradients({"ids": [1]}, {"ids": np.full((1, 4), 1e20)})
        with pytest.warns(UsageWarning, match=r"\['table'\] hold values that are NaN"):
            sharded.save(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["save-0", "save-3", MARK]
    with pytest.raises(ValueError, match=r"NaN or infinite.*is step 0: load .*save-0.*step=3"):
        sharded.load(tmp_path)
    sharded.load(tmp_path, step=3)
    assert sharded.step == 3
    sharded.load(tmp_path, step=0)
    assert_close(sharded.weights("table"), VIDEO, 0)
    sharded.save(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["save-4", MARK]


def test_a_url_is_not_taken_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sharded = ShardedEmbedding(one_feature())
    for call in (sharded.save, sharded.load):
        with pytest.raises(
            ValueError, match=r"local or mounted folder, not at memory://bucket/t\."
        ):
            call("memory://KEY:SECRET@bucket/t?token=SECRET")
    assert not os.listdir()


def test_a_version_1_checkpoint_is_kept_among_later_ones(tmp_path):
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path, dirs_exist_ok=True)
    sharded = ShardedEmbedding(one_feature(np.zeros((8, 4))), Adagrad())
    sharded.save(tmp_path, keep=2)
    sharded.load(tmp_path, step=1)
    assert_close(sharded.weights("table")[2], VIDEO[2])


@pytest.mark.parametrize("name", ["weights.1.npy", "accumulators.0.npy", "ids.parquet"])
def test_a_zeroed_block_is_refused_before_any_change(engine, name, tmp_path):
    ids = np.arange(3000) * 2**40
    ShardedEmbedding(with_ids(ids), Adagrad(), 2).save(tmp_path)
    with open(tmp_path / "save-0" / f"table-0.{name}", "r+b") as file:
        file.seek(4096)
        file.write(bytes(4096))
    sharded = engine(with_ids(ids[::-1], initializer=1), Adagrad(), 2)
    with pytest.raises(ValueError, match=f"{name} is damaged: its checksum"):
        sharded.load(tmp_path)
    assert (sharded.weights("table") == 1).all()


@pytest.mark.parametrize(
    ("size", "name"),
    [(1000, "table-0.weights.0.npy"), (5000, "table-0.ids.parquet"), (5001, "vectors.parquet")],
)
def test_a_disk_without_room_names_the_path_and_loses_nothing(size, name, tmp_path):
    sharded = ShardedEmbedding(with_ids([f"{i**40}" for i in range(200)]))
    sharded.save(tmp_path)
    sharded.export("table", tmp_path / "vectors.parquet")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with pytest.raises(OSError, match=f"{tmp_path}.*{name}"):
            sharded.export("table", tmp_path / name) if name == "vectors.parquet" else sharded.save(
                tmp_path
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_a_disk_without_room_for_the_manifest_gets_the_rest_back(tmp_path):
    sharded, limits = trained(), resource.getrlimit(resource.RLIMIT_FSIZE)
    sharded.save(tmp_path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    try:
        with pytest.raises(OSError, match=MANIFEST):
            sharded.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(os.listdir(tmp_path)) == ["save-0", MARK]


def test_ranges_intersect_as_sets_do():
    ranges = [range(*each) for each in product([0, 1, 5], [3, 30], [1, 2, 3, 4, 6])]
    for first, second in product(ranges, repeat=2):
        assert list(intersect(first, second)) == sorted(set(first) & set(second))


def test_saving_again_replaces_the_checkpoint_and_nothing_else(tmp_path):
    (tmp_path / "model.pt").write_text("dense weights")
    trained(steps=1).save(tmp_path)
    trained(shards=2).save(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["model.pt", "save-1", "sharded-tables.json"]
    assert loaded(tmp_path)["step"] == 2


def saved_steps(folder):
    paths = sorted(folder.glob(f"save-*/{MANIFEST}"))
    return [json.loads(path.read_text())["step"] for path in paths]


def at_step(step):
    """Tables whose every weight is their step."""
    sharded = ShardedEmbedding(one_feature(np.full((8, 4), step)), None, 2)
    sharded.step = step
    return sharded


def step_in(folder):
    (sharded := at_step(0)).load(folder)
    assert (sharded.weights("table") == sharded.step).all()
    return sharded.step


def test_a_kill_at_any_point_leaves_the_old_checkpoint_or_the_new(tmp_path):
    saves = (partial(at_step(step).save, tmp_path) for step in (1, 2))
    check_every_kill(*saves, partial(step_in, tmp_path), tmp_path)


def test_two_jobs_save_to_one_folder_while_a_third_loads(tmp_path):
    at_step(1).save(tmp_path)
    with ThreadPoolExecutor(2) as pool:
        saves = [pool.submit(at_step(step).save, tmp_path) for step in range(2, 22)]
        while not saves[-1].done():
            assert step_in(tmp_path) > 0
        for save in saves:
            save.result()
    assert len(os.listdir(tmp_path)) == 2


def test_a_load_that_has_begun_outlasts_the_deletion_of_its_files(tmp_path):
    at_step(1).save(tmp_path)
    placement = at_step(0)._placement
    begun = checkpoint.Checkpoint(tmp_path, placement)
    at_step(2).save(tmp_path)
    assert saved_steps(tmp_path) == [2]
    [(_, values)] = begun.read(placement.tables["table"], "weights", 1)
    assert values.tolist() == [[1] * 4] * 4


def test_without_keep_the_last_one_holds(tmp_path):
    for step, keep in enumerate([3, None, None, None]):
        checkpoint.save(tmp_path, (own := at_step(step))._placement, step, own._pieces(), keep=keep)
    assert saved_steps(tmp_path) == [1, 2, 3]


def test_a_folder_of_version_2_keeps_as_many_as_it_has_and_they_load_alone(tmp_path):
    shutil.copytree(Path(__file__).with_name("version_2"), tmp_path, dirs_exist_ok=True)
    sharded = ShardedEmbedding(with_ids(list("abcdefg")), Adagrad(rowwise=True))
    sharded.load(tmp_path / "save-1")
    before = state(sharded, ["table"])
    checkpoint.save(tmp_path, sharded._placement, 3, sharded._pieces())
    assert saved_steps(tmp_path) == [2, 3]
    assert not (tmp_path / "save-0").exists()
    sharded.load((tmp_path / "save-1").rename(tmp_path / "best"))
    assert_close(state(sharded, ["table"]), before, 0)


def test_checkpoints_need_nothing_outside_their_own_folders(tmp_path):
    for step in (1, 2, 3):
        at_step(step).save(tmp_path, keep=4)
    (tmp_path / MARK).unlink()
    assert (step_in(tmp_path), step_in(tmp_path / "save-1")) == (3, 2)
    at_step(4).save(tmp_path, keep=4)
    assert saved_steps(tmp_path) == [1, 2, 3, 4]


def test_a_save_deletes_only_what_a_save_wrote(tmp_path):
    theirs = [tmp_path / f"save-{number}" / "model.pt" for number in (0, 2, 100)]
    for path in theirs:
        path.parent.mkdir()
        path.touch()
    at_step(1).save(tmp_path)
    (dense := tmp_path / "save-1" / "dense.pt").touch()
    at_step(2).save(tmp_path)
    assert (step_in(tmp_path), step_in(tmp_path / "save-3")) == (2, 2)
    for path in [*theirs, dense]:
        assert list(path.parent.iterdir()) == [path]


def test_a_checkpoint_that_is_only_linked_into_the_folder_is_never_deleted(tmp_path):
    at_step(1).save(tmp_path / "pretrained")
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "save-0").symlink_to(tmp_path / "pretrained" / "save-0")
    at_step(2).save(tmp_path / "run")
    assert (step_in(tmp_path / "pretrained"), step_in(tmp_path / "run")) == (1, 2)


def test_the_checkpoint_of_other_tables_is_not_replaced(tmp_path):
    at_step(1).save(tmp_path)
    with pytest.raises(FileExistsError, match=r"tables \['table'\].*folder of their own"):
        trained().save(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["save-0", MARK]


def test_an_earlier_checkpoint_is_not_loaded_in_silence_for_a_damaged_one(tmp_path):
    for step in (1, 2):
        at_step(step).save(tmp_path, keep=2)
    (tmp_path / "save-1" / MANIFEST).unlink()
    with pytest.raises(ValueError, match=r"save-1 is no finished checkpoint.*step=1"):
        step_in(tmp_path)
    (sharded := at_step(0)).load(tmp_path, step=1)
    assert sharded.step == 1


def test_several_writers_each_save_their_own_shard(tmp_path):
    sharded, barrier, texts = trained(), threading.Barrier(3, timeout=30), []

    def together(action):
        action()
        barrier.wait()

    def gather(text):
        together(lambda: texts.append(text))
        return texts

    def save(rank):
        own = [piece for piece in sharded._pieces() if piece[2] == rank]
        means = {"leader": rank == 0, "together": together, "gather": gather}
        checkpoint.save(tmp_path, sharded._placement, 2, own, **means)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save, range(3)))
    assert_close(loaded(tmp_path), state(sharded), 0)


def test_no_whole_table_is_held_to_create_save_or_load(tmp_path, monkeypatch):
    monkeypatch.setattr("merlin.loader.sharded.placement._BLOCK_BYTES", 100_000)
    features = [FeatureConfig("ids", TableConfig("t", 50_000, 16))]
    expected = ShardedEmbedding(features).weights("t")
    tracemalloc.start()
    try:
        ShardedEmbedding(features, shards=2, directory=tmp_path).save(tmp_path / "saved")
        restored = ShardedEmbedding(features, shards=3, directory=tmp_path, seed=1)
        restored.load(tmp_path / "saved")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < expected.nbytes / 4
    assert np.array_equal(restored.weights("t"), expected)


def test_another_optimizer_takes_the_weights_alone(engine, tmp_path):
    original, restored = trained(), engine(tpu_features(), Adagrad(), 2)
    original.save(tmp_path)
    train(restored, IDS)
    with pytest.raises(ValueError, match=r"no slot 'accumulators'.*weights_only"):
        restored.load(tmp_path)
    restored.load(tmp_path, weights_only=True)
    expected = {"weights": original.weights("user"), "accumulators": np.full(USER.shape, 0.1)}
    assert_close(state(restored, ["user"]), {"step": 0, "user": expected})


def edit(change):
    def damage(folder):
        manifest = json.loads((folder / "save-0" / MANIFEST).read_text())
        change(manifest)
        (folder / "save-0" / MANIFEST).write_text(json.dumps(manifest))

    return damage


LAST = "save-0/table-1.velocities.2.npy"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(folder / LAST, 140), "velocities.2.npy is cut short"),
        (lambda folder: os.truncate(folder / LAST, 0), "velocities.2.npy is cut short"),
        (lambda folder: os.remove(folder / LAST), "velocities.2.npy"),
        (lambda folder: np.save(folder / LAST, np.ones((5, 2))), "should hold float32"),
        (lambda folder: os.remove(folder / "save-0" / MANIFEST), "no finished checkpoint"),
        (lambda folder: os.truncate(folder / "save-0" / MANIFEST, 50), "damaged"),
        (edit(lambda saved: saved.update(version=4)), "version 4"),
        (edit(lambda saved: saved["tables"].pop("user")), "no table 'user'"),
        (edit(lambda saved: saved["tables"]["user"].update(dim=3)), r"\(16, 3\), not \(16, 2\)"),
        (edit(lambda saved: saved["tables"]["user"]["arrays"]["weights"].pop()), "lacks rows"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(damage, message, tmp_path):
    trained(steps=1).save(tmp_path)
    damage(tmp_path)
    sharded = trained(steps=0)
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        sharded.load(tmp_path)
    assert_close(state(sharded), state(trained(steps=0)), 0)
