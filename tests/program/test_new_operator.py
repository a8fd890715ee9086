"""The operator that docs/architecture.md shows needs no more code than is there."""

import pickle

import numpy as np
import pytest

from merlin.loader import Dataset, LoaderBase, Workflow, ops
from merlin.loader.program.elementwise import Elementwise
from tests.device.samples import downloads
from tests.graph.running import load, with_nulls
from tests.test_docs import ROOT, runnable_blocks

DATA = {"x": [1, None, -3], "lists": [[0.5], [], [2.0, 4.0]]}


@pytest.fixture
def source():
    blocks = runnable_blocks(ROOT / "docs" / "architecture.md")
    (block,) = (each for each in blocks if "class Square" in each)
    return block.strip()


@pytest.fixture
def square(source, monkeypatch):
    monkeypatch.setattr(ops, "Square", None, raising=False)
    exec(source, names := {"__name__": ops.__name__})
    ops.Square = names["Square"]
    return ops.Square()


def test_it_is_short(source):
    assert len(source.splitlines()) < 40


def test_it_is_fused_with_its_neighbours(square, monkeypatch):
    loader = LoaderBase(DATA, 3, transforms=["x", "lists"] >> square >> ops.Clip(max_value=10))
    monkeypatch.delattr(Elementwise, "evaluate")
    ((features, _),) = loader
    assert with_nulls(features["x"]) == [1, None, 9]
    assert features["lists"].to_list() == [[0.25], [], [4, 10]]


def test_it_runs_on_a_device(square, device):
    dataset = Dataset({"x": device.put(np.array([1, -3]))})
    config = LoaderBase(dataset, 2, transforms=["x"] >> square)._runtime.config
    with downloads(device) as sizes:
        result = config.runner.run(config.reader.read(0))
    assert (sizes, result["x"].to_list()) == ([], [1, 9])


def test_it_narrows_saves_and_pickles(square, tmp_path):
    graph = ["x", "lists"] >> pickle.loads(pickle.dumps(square))
    Workflow(graph).fit(DATA).save(tmp_path)
    assert Workflow.load(tmp_path).transform({"x": 5}, columns="x")["x"].to_list() == [25]


def test_it_refuses_what_it_cannot_hold(square):
    with pytest.raises(ValueError, match=r"'x' has the value 1.*Put Clip first"):
        load({"x": np.float32([1e30])}, ["x"] >> square)
