"""A graph that the release pickled gives what it gave there."""

import json
import pickle

import pytest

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
    graph = pickle.loads((STORED / f"graphs/{name}.pickle").read_bytes())
    assert graphs.outputs(graph) == PINNED[name]
    again = pickle.loads(pickle.dumps(graph))
    assert graphs.outputs(again) == PINNED[name]
    assert repr(again) == repr(graph)
