"""A graph that 3de99fc pickled gives what it gave there."""

import json
import pickle
import tarfile

import pytest

from merlin.loader import ops
from tests.release import graphs
from tests.release.sources import STORED

PINNED = json.loads((STORED / "graphs.json").read_text())
NAMES = [
    pytest.param(name, marks=() if name.startswith(("numpy/", "array")) else pytest.mark.heavy)
    for name in PINNED
]


@pytest.mark.parametrize("name", NAMES)
def test_a_pickled_graph_gives_the_same_columns(name, monkeypatch):
    pytest.importorskip(name.partition("/")[0])
    monkeypatch.chdir(STORED / "tables")  # Only a mapped table still needs its file.
    with tarfile.open(STORED / "3de99fc/graphs.tar.gz") as archive:
        graph = pickle.load(archive.extractfile(f"./{name}.pickle"))
    assert graphs.outputs(graph) == PINNED[name]
    again = pickle.loads(pickle.dumps(graph))
    assert graphs.outputs(again) == PINNED[name]
    assert repr(again) == repr(graph)


@pytest.mark.parametrize(
    ("state", "remedy"),
    [
        ({"_settings": {None: None}}, "dump it again with commit 3de99fc"),
        (ops.LogOp().__getstate__() | {"__version__": 3}, "a newer merlin-loader"),
    ],
)
def test_a_pickle_of_another_time_names_the_remedy(state, remedy):
    with pytest.raises(ValueError, match=f"LogOp .*{remedy}"):
        object.__new__(ops.LogOp).__setstate__(state)
