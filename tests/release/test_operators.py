"""What 3de99fc pickled or saved gives what it gave there, though defaults have changed."""

import json
import pickle
import tarfile

import pytest

from merlin.loader import Workflow
from tests.release import operators
from tests.release.sources import STORED

PINNED = json.loads((STORED / "3de99fc/operators.json").read_text())
# Every graph now passes a sample's weight on. What it computed is as it was.
PINNED["star-weight"]["loaded"]["weight"] = ["float32", [1.0, 2.0, 1.0, 2.0, 1.0], None]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with tarfile.open(STORED / "3de99fc/operators.tar.gz") as archive:
        archive.extractall(path := tmp_path_factory.mktemp("stored"), filter="data")
    return path


@pytest.mark.parametrize("name", PINNED)
def test_a_pickled_graph_gives_the_same_batch(name, folder):
    pinned, graph = PINNED[name], pickle.loads((folder / f"{name}.pickle").read_bytes())
    # A pickle holds no fill_null, which a loader now asks for where a null would be a label.
    data = "seen filled" if name == "next-item" else pinned["data"]
    assert operators.fitted(graph, data) == pinned["loaded"]
    assert operators.fitted(pickle.loads(pickle.dumps(graph)), data) == pinned["loaded"]


@pytest.mark.parametrize("name", [name for name in PINNED if "served" in PINNED[name]])
def test_a_saved_workflow_gives_the_same_batch_and_answer(name, folder, tmp_path):
    pinned, workflow = PINNED[name], Workflow.load(folder / name, operators=operators.SUBCLASSES)
    workflow.save(tmp_path / "again")
    for each in workflow, Workflow.load(tmp_path / "again", operators=operators.SUBCLASSES):
        assert operators.loaded(each, pinned["data"]) == pinned["loaded"]
        assert operators.served(each, pinned["data"]) == pinned["served"]
