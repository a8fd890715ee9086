"""The file: its operators, tables beside it, and a model behind the workflow."""

import shutil
import sys

import numpy as np
import pytest

from merlin.loader import ColumnSelector, Workflow, ops
from tests.export.serving import Exported, onnx, session_of

helper, FLOAT, INT64 = onnx.helper, onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
IDS = np.random.default_rng(0).integers(-(2**63), 2**63, 1000)
VECTORS = np.random.default_rng(1).random((1001, 4), np.float32)


@pytest.fixture
def workflow():
    graph = ["item"] >> ops.Categorify(IDS) >> ops.EmbeddingOperator(VECTORS)
    return Workflow(graph + ColumnSelector("age")).fit({"item": [1], "age": [1.0]})


def nodes(path):
    return onnx.load(path, load_external_data=False).graph.node


def test_a_vocabulary_is_a_hash_table_of_the_standard(workflow, tmp_path):
    workflow.to_onnx(path := tmp_path / "new" / "features.onnx")
    assert {node.domain for node in nodes(path)} == {"", "ai.onnx.ml"}
    assert [node.op_type for node in nodes(path)].count("LabelEncoder") == 1
    first = path.read_bytes()
    workflow.to_onnx(path)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [first]


def test_tables_that_do_not_fit_are_stored_beside_the_file(workflow, tmp_path, monkeypatch):
    with monkeypatch.context() as small:
        small.setattr("merlin.loader.export.writing.MOST_BYTES", 10_000)
        small.setattr("merlin.loader.export.exporting.MOST_HASHED", 100)
        for _ in range(2):
            exported = Exported(workflow, tmp_path)
            items = [*IDS.tolist(), 0, -(2**63), 2**63 - 1, None]
            answer = exported.check({"item": items, "age": [1.0]})
            np.testing.assert_array_equal(answer["embeddings"][:1000], VECTORS[1:])
            assert sorted(each.suffix for each in tmp_path.iterdir()) == [".data", ".onnx"]
        assert (tmp_path / "workflow.onnx").stat().st_size < 10_000
        words = Workflow(["word"] >> ops.Categorify()).fit({"word": list(map(str, IDS))})
        with pytest.raises(ValueError, match=r"strings take .* max_size="):
            words.to_onnx(tmp_path / "workflow.onnx")
    workflow.to_onnx(tmp_path / "workflow.onnx")
    assert [each.name for each in tmp_path.iterdir()] == ["workflow.onnx"]


def test_a_folder_or_a_workflow_without_a_fit_is_refused(workflow, tmp_path):
    (tmp_path / "kept").touch()
    with pytest.raises(IsADirectoryError, match="is a folder"):
        workflow.to_onnx(tmp_path)
    with pytest.raises(ValueError, match="has not been fitted"):
        Workflow(["a"] >> ops.Categorify()).to_onnx(tmp_path / "features.onnx")
    assert [each.name for each in tmp_path.iterdir()] == ["kept"]


def scorer(name="embeddings", kind=FLOAT, shape=("rows", 4), opset=21):
    """Its weights are called `item`, as a column is."""
    graph = helper.make_graph(
        [helper.make_node("MatMul", [name, "item"], ["score"])],
        "scorer",
        [helper.make_tensor_value_info(name, kind, shape)],
        [helper.make_tensor_value_info("score", FLOAT, [None])],
        [onnx.numpy_helper.from_array(np.float32([1, 2, 3, 4]), "item")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("is_external", [False, True])
def test_a_model_is_joined_to_the_columns_that_it_takes(workflow, opset, is_external, tmp_path):
    (path := tmp_path / "trained" / "model.onnx").parent.mkdir()
    onnx.save(scorer(opset=opset), path, save_as_external_data=is_external, size_threshold=0)
    workflow.to_onnx(tmp_path / "both.onnx", model=path)
    shutil.rmtree(path.parent)
    (scores,) = session_of(tmp_path / "both.onnx").run(["score"], {"item": IDS[:3]})
    np.testing.assert_allclose(scores, VECTORS[1:4] @ [1, 2, 3, 4], 1e-6)


def test_a_models_branches_and_loops_find_its_weights(tmp_path):
    """PyTorch exports an `EmbeddingBag` so."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 19]>
        scorer (float[rows] age) => (float[rows] score) <float item = {3}, bool is_on = {1}> {
            score = If (is_on) <
                then_branch = on () => (float[rows] scaled) { scaled = Mul (age, item) },
                else_branch = off () => (float[rows] same) { same = Identity (age) }
            >
        }
    """)
    before = model.SerializeToString()
    workflow = Workflow(["age"] >> ops.Cast("float32")).fit({"age": [1]})
    workflow.to_onnx(path := tmp_path / "both.onnx", model=model)
    assert session_of(path).run(["score"], {"age": np.array([2, 5])})[0].tolist() == [6, 15]
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (scorer("vectors"), r"takes \['vectors'\], but the workflow gives \['item', 'embeddings'"),
        (scorer(kind=INT64), "'embeddings' as int64, but the workflow gives float32"),
        (scorer(shape=(256, 4)), r"shape \(256, 4\), but the workflow gives \(None, 4\)"),
        (len, "Export it first"),
        (__file__, "not an ONNX model"),
    ],
    ids=["name", "type", "rows", "object", "file"],
)
def test_a_model_that_does_not_fit_is_refused(workflow, model, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        workflow.to_onnx(tmp_path / "both.onnx", model=model)
    assert list(tmp_path.iterdir()) == []


def test_without_onnx_the_error_says_how_to_install_it(workflow, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("merlin.loader.export")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError) as raised:
        workflow.to_onnx(tmp_path / "features.onnx")
    assert 'pip install "onnx' in raised.value.__notes__[0]
