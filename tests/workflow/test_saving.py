import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import ColumnSelector, Dataset, Operator, Schema, Tags, Workflow, ops
from merlin.loader.storage.manifest import records_of
from merlin.loader.workflow.saved_values import ValueDecoder, ValueEncoder
from tests.storage.killing import check_every_kill, without_exchange
from tests.workflow.helpers import lists

ROWS = {"id": [1, 0, 1], "x": [1.0, 2.0, 4.0]}


class Scale(Operator):
    def __init__(self, factor):
        self.factor = factor

    def config(self):
        return {"factor": self.factor}

    def transform(self, col_selector, batch):
        assert batch.num_rows
        return {f"{name}_scaled": self.factor * batch[name].values for name in col_selector.names}


@pytest.fixture
def saved(tmp_path):
    Workflow(["id"] >> ops.Categorify()).fit(ROWS).save(tmp_path / "saved")
    return tmp_path / "saved"


def test_every_kind_of_node_is_saved(tmp_path):
    data = Dataset(ROWS)
    data.schema = Schema(c.with_tags(Tags.ITEM) if c.name == "id" else c for c in data.schema)
    codes = ColumnSelector(tags=Tags.ITEM) >> ops.Categorify()
    scaled = ColumnSelector("*") >> Scale(np.float32(2))
    dropped = ["id"] >> ops.Categorify() >> ops.Rename({"id": "id_scaled"})
    workflow = Workflow(codes + codes["id"] + (scaled - dropped)).fit(data)
    workflow.save(tmp_path)
    with pytest.raises(ValueError, match=r"operators=\[Scale\]"):
        Workflow.load(tmp_path)
    restored = Workflow.load(tmp_path, operators=[Scale])
    assert lists(restored.transform({"id": 0, "x": 4})) == {"id": [2], "x_scaled": [8]}
    assert (repr(restored), restored.output_schema) == (repr(workflow), workflow.output_schema)


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**70, 0.1, float("-inf"), "é\0", b"\xff", (1, [2]), range(1, 9, 2)],
        {1: {"dict": 2}, (3, 4): Tags.USER, None: ColumnSelector("a", [Tags.ITEM, "mine"])},
        [np.float16(0.1), np.uint64(2**63), np.bool_(True), np.dtype("i2"), str, float],
        [np.eye(2, dtype="f4"), np.array([["a"], ["b"]], object), np.array(["c"]), np.empty(0)],
        [pa.array(["a", None]), pa.array([], pa.int8()), pa.table({"a": [[1], None]})],
        [pa.timestamp("ms", "+09:00"), pa.decimal128(9, 2), pa.date32(), pa.float16(), pa.null()],
    ],
)
def test_values_come_back_as_they_were(tmp_path, value):
    encoder = ValueEncoder()
    text = json.dumps(encoder.encode(value), allow_nan=False)
    encoder.write(tmp_path)
    back = ValueDecoder(tmp_path, records_of(tmp_path.iterdir())).decode(json.loads(text))
    for ours, theirs in zip(back, value, strict=True):
        assert type(ours) is type(theirs)
        assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None)
        assert np.all(ours == theirs)
    assert not isinstance(value, dict) or back == value


TABLE = np.arange(8000, dtype=np.float32).reshape(2, 4000)


def vectors(workflow):
    return workflow.transform({"id": [0, 1]})["embeddings"].values


@pytest.mark.parametrize("how", ["loaded", "mapped", "shards", "converted"])
def test_a_saved_workflow_holds_its_table(how, tmp_path):
    (own := tmp_path / "own").mkdir()
    for name, rows in {"table": TABLE, "first": TABLE[:1], "second": TABLE[1:]}.items():
        np.save(own / name, rows)
    np.savez(own / "table", vectors=TABLE[::-1], id=[1, 0])
    if how == "converted":
        lookup = ops.EmbeddingOperator.from_file(own / "table.npz", mmap=True, cache_dir=own)
    else:
        paths = [own / "first.npy", own / "second.npy"] if how == "shards" else own / "table.npy"
        lookup = ops.EmbeddingOperator(paths, mmap=how != "loaded")
    Workflow(["id"] >> lookup).fit(ROWS).save(tmp_path / "saved")
    served = Workflow.load(tmp_path / "saved")
    for path in own.rglob("*.npy"):
        np.save(path, np.ones((1, 1)))
    assert np.array_equal(vectors(served), TABLE)
    assert (len(pickle.dumps(served)) < TABLE.nbytes) == (how != "loaded")
    assert np.array_equal(vectors(pickle.loads(pickle.dumps(served))), TABLE)
    shutil.rmtree(own)
    served.save(tmp_path / "saved")
    moved = (tmp_path / "saved").rename(tmp_path / "moved")
    assert np.array_equal(vectors(Workflow.load(moved)), TABLE)


def test_a_later_save_does_not_change_the_table_of_a_loaded_workflow(tmp_path):
    def save(table):
        np.save(tmp_path / "table.npy", table)
        lookup = ops.EmbeddingOperator(tmp_path / "table.npy", mmap=True)
        Workflow(["id"] >> lookup).fit(ROWS).save(tmp_path / "saved")

    save(TABLE)
    served = Workflow.load(tmp_path / "saved")
    save(TABLE + 1)
    assert np.array_equal(vectors(served), TABLE)
    with pytest.raises(ValueError, match="has changed since it was saved"):
        pickle.loads(pickle.dumps(served))


def coding(ids):
    return Workflow(["a", "b"] >> ops.Categorify()).fit({"a": ids, "b": ids})


def ids_in(folder):
    workflow = Workflow.load(folder)
    return [list(workflow.vocabulary(name)) for name in "ab"]


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_point_leaves_the_old_workflow_or_the_new(
    can_exchange, tmp_path, monkeypatch
):
    if not can_exchange:
        without_exchange(monkeypatch)
    saves = (partial(coding(ids).save, tmp_path / "saved") for ids in ([1], [2]))
    check_every_kill(*saves, partial(ids_in, tmp_path / "saved"), tmp_path)


def test_a_load_during_saves_gives_one_whole_workflow(tmp_path):
    workflows, folder = [coding([1]), coding([2])], tmp_path / "saved"
    workflows[0].save(folder)
    with ThreadPoolExecutor(2) as pool:
        saves = [pool.submit(workflow.save, folder) for workflow in 10 * workflows]
        while not saves[-1].done():
            assert ids_in(folder) in ([[1], [1]], [[2], [2]])
        for save in saves:
            save.result()
    assert os.listdir(tmp_path) == ["saved"]


class Unconfigured(Operator):
    def transform(self, col_selector, batch):
        return batch


class Halve(ops.Clip):
    def __init__(self):
        super().__init__(0, 1)


def squared(batch):
    return batch


def live_table():
    from merlin.loader.sharded import FeatureConfig, ShardedEmbedding, TableConfig

    return ShardedEmbedding([FeatureConfig("id", TableConfig("ids", 2, 4))]).table("ids")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: squared, "squared cannot be saved"),
        (lambda: ops.Rename(str.upper), "Rename cannot be saved.*function 'upper'"),
        (Unconfigured, r"Unconfigured cannot be saved.*no config\(\)"),
        (Halve, "Halve cannot be saved.*does not fit its constructor"),
        (lambda: ops.EmbeddingOperator(live_table()), "EmbeddingOperator cannot.*live table"),
    ],
)
def test_code_and_live_tables_are_refused_before_anything_is_written(tmp_path, make, message):
    workflow = Workflow(ColumnSelector("id") >> make()).fit(ROWS)
    with pytest.raises(TypeError, match=message):
        workflow.save(tmp_path / "deep" / "saved")
    assert not list(tmp_path.iterdir())


def test_a_change_to_any_file_is_noticed(saved, tmp_path):
    for number, name in enumerate(path.name for path in saved.iterdir()):
        copy = shutil.copytree(saved, tmp_path / str(number))
        content = (copy / name).read_bytes()
        (copy / name).write_bytes(content[: len(content) // 2])
        with pytest.raises(ValueError, match=name):
            Workflow.load(copy)
        (copy / name).unlink()
        with pytest.raises((ValueError, FileNotFoundError), match=name):
            Workflow.load(copy)


def test_a_newer_format_is_refused(saved):
    manifest = saved / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
    with pytest.raises(ValueError, match="newer merlin-loader"):
        Workflow.load(saved)


def test_saving_replaces_only_a_workflow(saved, monkeypatch):
    workflow = Workflow(["id"] >> ops.Categorify()).fit({"id": [5]})
    with monkeypatch.context() as patch:
        patch.setattr(ValueEncoder, "write", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            workflow.save(saved)
    assert list(Workflow.load(saved).vocabulary("id")) == [1, 0]
    workflow.save(saved)
    assert list(Workflow.load(saved).vocabulary("id")) == [5]
    for name in "model.pt", "2024.parquet":
        (saved / name).write_text("the user's")
        with pytest.raises(FileExistsError, match=name):
            workflow.save(saved)
        (saved / name).unlink()
    (saved / "manifest.json").write_text('{"of": "another program"}')
    with pytest.raises(FileExistsError, match="folder of its own"):
        workflow.save(saved)


def test_a_file_that_the_manifest_has_lost_is_named(tmp_path):
    Workflow(["item"] >> ops.Categorify()).fit({"item": [7]}).save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["files"]["0000.parquet"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=r"damaged: it does not list 0000\.parquet"):
        Workflow.load(tmp_path)
