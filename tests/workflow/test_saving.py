import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import ColumnSelector, Dataset, Operator, Schema, Tags, Workflow, ops
from merlin.loader.workflow.values import ValueDecoder, ValueEncoder
from tests.workflow.helpers import assert_same, lists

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
    back = ValueDecoder({path.name: path for path in tmp_path.iterdir()}).decode(json.loads(text))
    for ours, theirs in zip(back, value, strict=True):
        assert type(ours) is type(theirs)
        assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None)
        assert np.all(ours == theirs)
    assert not isinstance(value, dict) or back == value


def test_a_table_is_included_unless_it_is_mapped(tmp_path):
    for mmap in False, True:
        np.save(tmp_path / "table.npy", np.float32([[1, 2], [3, 4]]))
        lookup = ops.EmbeddingOperator(tmp_path / "table.npy", mmap=mmap)
        workflow = Workflow(["id"] >> lookup).fit(ROWS)
        workflow.save(tmp_path / "saved")
        assert any((tmp_path / "saved").glob("*.npy")) != mmap
        assert_same(Workflow.load(tmp_path / "saved").transform(ROWS), workflow.transform(ROWS))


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
    (saved / "model.pt").write_text("weights")
    with pytest.raises(FileExistsError, match=r"model\.pt"):
        workflow.save(saved)


def test_a_file_that_the_manifest_has_lost_is_named(tmp_path):
    Workflow(["item"] >> ops.Categorify()).fit({"item": [7]}).save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["sha256"]["0000.parquet"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=r"damaged: it does not list 0000\.parquet"):
        Workflow.load(tmp_path)
