"""Many like columns are computed as one matrix, and their ids are looked up in one table."""

import random

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, Workflow, ops
from tests.export.serving import FAILURES, Exported, onnx

perfect_hash = pytest.importorskip("merlin.loader.export.perfect_hash")

NAMES = [f"id{n}" for n in range(14)]
COUNT = np.arange(300)
VOCABULARIES = [
    np.random.default_rng(0).integers(-(2**63), 2**63, 2000),
    np.array([0, -1, 2**63 - 1, -(2**63)]),
    np.array([5]),
    np.uint64([7, 2**63, 2**64 - 1]),
    COUNT + 1,
    COUNT << 54,
    (COUNT // 4 << 32) + COUNT % 4,
]


@pytest.fixture(autouse=True)
def _no_vocabulary_is_small(monkeypatch):
    monkeypatch.setattr("merlin.loader.export.side_by_side.CACHED", 0)


def operators(folder):
    return [node.op_type for node in onnx.load(folder / "workflow.onnx").graph.node]


def as_signed(number):
    return (number + 2**63) % 2**64 - 2**63


@pytest.mark.parametrize("options", [{}, {"start": 5, "unknown": 2, "dtype": "int32"}])
@pytest.mark.parametrize("dtype", ["int64", "uint64", "int8"])
def test_many_vocabularies_are_one_table(dtype, options, tmp_path):
    known = dict(zip(NAMES, VOCABULARIES * 2, strict=True))
    rows = Dataset({name: np.ones(1, dtype) for name in NAMES})
    exported = Exported(Workflow(NAMES >> ops.Categorify(known, **options)).fit(rows), tmp_path)
    # No uint64 is negative, so half of one vocabulary is left out, and its codes lie too far apart.
    assert operators(tmp_path).count("LabelEncoder") == (2 if dtype == "uint64" else 0)
    ids = np.concatenate([each.astype(dtype) for each in VOCABULARIES]).tolist()
    answer = exported.check(dict.fromkeys(NAMES, ids))
    assert len(set(answer["id4"])) > 100
    rng = random.Random(0)
    for rows, singles, pool in (
        (0, 0, ids),
        (0, 5, ids),
        (1, 0, ids),
        (9, 5, ids),
        (9, 5, [None, 5]),
    ):
        sizes = [1] * singles + [rows] * (len(NAMES) - singles)
        exported.check({name: rng.choices(pool, k=k) for name, k in zip(NAMES, sizes, strict=True)})


@pytest.mark.parametrize("size", [1, 3, 40, 255, 256])
def test_an_id_whose_hash_is_near_a_known_one_is_unknown(size, tmp_path):
    """A slot keeps only the high bits of a hash, and those of a free one are 0."""
    known = VOCABULARIES[0][:size]
    factor = perfect_hash.build(known, np.arange(size)).factor
    hashes = [0, -(2**63), *(int(each) * factor for each in known[:3])]
    near = [(one ^ low) * pow(factor, -1, 2**64) for one in hashes for low in range(1024)]
    ids = np.array([as_signed(each) for each in near])
    workflow = Workflow(NAMES >> ops.Categorify(dict.fromkeys(NAMES, known)))
    exported = Exported(workflow.fit(dict.fromkeys(NAMES, known)), tmp_path)
    codes = {each: code for code, each in enumerate(known.tolist(), 1)}
    answer = exported.run(dict.fromkeys(NAMES, ids))
    assert answer["id0"].tolist() == [codes.get(each, 0) for each in ids.tolist()]


def test_like_columns_may_differ_in_a_string(tmp_path):
    fills = {name: str(at) for at, name in enumerate(NAMES)}
    rows = {name: ["7", None] for name in NAMES}
    workflow = Workflow(NAMES >> ops.FillMissing(fills) >> ops.Cast("int32")).fit(rows)
    assert Exported(workflow, tmp_path).check(rows)["id3"].tolist() == [7, 3]


def test_lengths_that_only_add_up_to_the_right_total_fail(tmp_path):
    rows = {name: np.arange(3) for name in NAMES}
    exported = Exported(Workflow(NAMES >> ops.Categorify()).fit(rows), tmp_path)
    with pytest.raises(FAILURES, match="same number of rows"):
        exported.run(rows | {"id3": np.arange(2), "id4": np.arange(4)})
    with pytest.raises(FAILURES):
        exported.run(rows | {"id3__valid": np.ones(0, bool), "id4__valid": np.arange(2) > 0})


def test_a_vocabulary_that_is_needed_by_itself_is_not_stored_twice(tmp_path):
    known, vectors = VOCABULARIES[0], np.arange(2001, dtype=np.float32)[:, None]
    codes = [*NAMES, "item"] >> ops.Categorify(dict.fromkeys([*NAMES, "item"], known))
    graph = codes >> ops.EmbeddingOperator(vectors, "item")
    rows = {name: known[:3].tolist() for name in [*NAMES, "item"]}
    Exported(Workflow(graph).fit(rows), tmp_path).check(rows)
    graph = onnx.load(tmp_path / "workflow.onnx").graph
    assert [node.input for node in graph.node if node.op_type == "LabelEncoder"] == [["item"]]
    assert [len(node.output) for node in graph.node if node.op_type == "Split"] == [len(NAMES)]


@pytest.mark.parametrize("dtype", ["float16", "float32", "uint8", "uint64", "bool"])
def test_like_outputs_share_their_nodes(dtype, tmp_path):
    def nodes(count):
        rows = pa.table({f"x{n}": pa.array([n, None], pa.int32()) for n in range(count)})
        graph = rows.column_names >> ops.FillMissing(1) >> ops.Clip(0, 9) >> ops.Cast(dtype)
        exported = Exported(Workflow(graph).fit(rows), tmp_path)
        for values in [3, None, 20], [3, -4]:
            exported.check(dict.fromkeys(rows.column_names, values))
        return len([each for each in operators(tmp_path) if each != "Identity"])

    assert nodes(20) - nodes(12) == 8  # Each is measured by itself, and no more.
