"""Nothing is left out of the export by accident."""

import importlib
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest

from merlin.loader import Dataset, Operator, Workflow, col, lit, ops
from merlin.loader import program as instructions
from merlin.loader.program import Instruction
from merlin.loader.sharded import FeatureConfig, ShardedEmbedding, TableConfig
from tests.export.serving import Exported

NEVER_IN_A_REQUEST = {
    # They make training examples.
    *("RandomCrop", "_Crop", "CommonLengths", "MaskItems", "NegativeSampler", "_Publish"),
    # Only the runner, a subclass's `transform`, or a graph without a schema makes them.
    *("Fused", "Standalone", "_Untyped"),
    # `LambdaOp` runs it inside a `Call`.
    *("_Mapper", "LambdaOp"),
}
DATA = {"id": [1, 2], "word": ["a", "b"], "x": [0.5, 1.5], "raw": [b"\xff", b"a"]}


def subclasses(kind):
    return {each for child in kind.__subclasses__() for each in {child} | subclasses(child)}


def test_every_instruction_has_a_translation_or_a_refusal_of_its_own():
    for module in pkgutil.iter_modules(instructions.__path__, f"{instructions.__name__}."):
        importlib.import_module(module.name)
    translate = importlib.import_module("merlin.loader.export.exporting").translate
    ours = [each for each in subclasses(Instruction) if each.__module__.startswith("merlin.")]
    lacking = set()
    for kind in ours:
        # A translation does not hold for a subclass that evaluates in another way.
        author = next(each for each in kind.__mro__ if "evaluate" in vars(each))
        covered = (each for each in translate.registry if issubclass(kind, each))
        if author is not Instruction and not any(issubclass(each, author) for each in covered):
            lacking.add(kind.__name__)
    assert lacking == NEVER_IN_A_REQUEST


def test_the_manual_names_every_operator():
    page = (Path(__file__).parents[2] / "docs" / "workflows.md").read_text()
    named = set(re.findall(r"`(\w+)`", page.partition("### What is covered")[2]))
    assert {name for name in set(ops.__all__) - named if "Tag" not in name} <= {"AddMetadata"}


class Double(Operator):
    def transform(self, col_selector, batch):
        return {"x": batch["x"].values * 2}


class MyClip(ops.Clip):
    pass


def tables():
    return ShardedEmbedding([FeatureConfig("id", TableConfig("table", 10, 4))])


@pytest.mark.parametrize(
    ("column", "make", "message"),
    [
        ("x", lambda: ops.LambdaOp(np.sin), r"LambdaOp, on the columns \['x'\].*Compute"),
        ("x", Double, r"Double, on the columns \['x'\].*Python code"),
        ("x", lambda: MyClip(0), r"MyClip, on the columns \['x'\].*Python code"),
        ("word", lambda: ops.HashBucket(9), r"HashBucket, on the columns \['word'\].*Categorify"),
        (["word", "x"], lambda: ops.HashedCross(9), "HashedCross.*'word'.*cannot hash strings"),
        ("x", lambda: ops.Cast(str), r"Cast, on the columns \['x'\].*dtypes="),
        ("word", lambda: ops.Compute(y=col("word") < lit("b")), "Compute.*'word'.*in order"),
        ("raw", ops.Categorify, "Column 'raw'.*bytes"),
        ("id", lambda: ops.Preprocess(tables()), r"Preprocess, on the columns \['id'\]"),
        ("id", lambda: ops.EmbeddingOperator(tables().table("table")), "Embedding.*NumPy array"),
    ],
)
def test_what_has_no_form_is_refused_before_anything_is_written(column, make, message, tmp_path):
    others = ["other"] >> ops.Clip(0)
    names = [column] if isinstance(column, str) else column
    workflow = Workflow((names >> make()) + others).fit(Dataset(DATA | {"other": [-1, 1]}))
    with pytest.raises(TypeError, match=f"{message}.*columns="):
        workflow.to_onnx(tmp_path / "features.onnx")
    assert list(tmp_path.iterdir()) == []
    assert Exported(workflow, tmp_path, "other").answer({"other": [-3]})["other"].tolist() == [0]
