"""What 3de99fc pickled or saved gives what it gave there, though defaults have changed."""

import json
import pickle
import tarfile

import pytest

from merlin.loader import Workflow
from tests.release import operators
from tests.release.sources import STORED

PINNED = json.loads((STORED / "3de99fc/operators.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with tarfile.open(STORED / "3de99fc/operators.tar.gz") as archive:
        archive.extractall(path := tmp_path_factory.mktemp("stored"), filter="data")
    return path


@pytest.mark.parametrize("name", PINNED)
def test_a_pickled_graph_gives_the_same_batch(name, folder):
    pinned, graph = PINNED[name], pickle.loads((folder / f"{name}.pickle").read_bytes())
    assert operators.fitted(graph, pinned["data"]) == pinned["loaded"]
    assert operators.fitted(pickle.loads(pickle.dumps(graph)), pinned["data"]) == pinned["loaded"]


@pytest.mark.parametrize("name", [name for name in PINNED if "served" in PINNED[name]])
def test_a_saved_workflow_gives_the_same_batch_and_answer(name, folder, tmp_path):
    pinned, workflow = PINNED[name], Workflow.load(folder / name, operators=operators.SUBCLASSES)
    workflow.save(tmp_path / "again")
    for each in workflow, Workflow.load(tmp_path / "again", operators=operators.SUBCLASSES):
        assert operators.loaded(each, pinned["data"]) == pinned["loaded"]
        assert operators.served(each, pinned["data"]) == pinned["served"]
