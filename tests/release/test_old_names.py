"""Every name that a pickled graph or module of the release can hold still leads somewhere."""

import pickle
import subprocess
import sys

import pytest

from merlin.loader.old_names import MOVED

# Those that the stored pickles happen not to hold. A user's own operator may keep any of them.
UNPINNED = """
    columns.batch.Batch columns.column.ListColumn columns.column.ScalarColumn
    graph.node.Node graph.operator.FunctionOperator graph.operator.Operator
    schema.column_schema.ColumnSchema schema.schema.Schema
    sharded.jax.ShardedEmbedding sharded.jax.State sharded.keras.DistributedEmbedding
    sharded.optimizers.Optimizer sharded.routed.Routed sharded.routed.Routes sharded.routed.Span
    sharded.storage.MappedFiles tables.keras._HostVectors
"""
FRAMEWORKS = {"sharded.jax": "jax", "sharded.keras": "tensorflow", "sharded.torch": "torch"}


def case(name):
    needs = [each for prefix, each in FRAMEWORKS.items() if name.startswith(f"{prefix}.")]
    return pytest.param(name, needs, id=name, marks=[pytest.mark.heavy] if needs else [])


def unpickle(name):
    module, _, name = name.rpartition(".")
    return pickle.loads(f"cmerlin.loader.{module}\n{name}\n.".encode())


@pytest.mark.parametrize(("name", "needs"), [*map(case, sorted({*UNPINNED.split(), *MOVED}))])
def test_an_old_name_unpickles(name, needs):
    for framework in needs:
        pytest.importorskip(framework)
    assert callable(unpickle(name))


def test_a_name_that_never_was_is_still_an_error():
    with pytest.raises(AttributeError, match="Nothing"):
        unpickle("sharded.layouts.Nothing")
    with pytest.raises(ModuleNotFoundError):
        unpickle("sharded.nowhere.Router")


@pytest.mark.heavy
def test_a_fresh_process_finds_old_names_without_a_framework():
    program = """
import pickle, sys
for module, name in [("sharded.array_router", "ArrayRouter"), ("sharded.layouts", "Layout")]:
    pickle.loads(f"cmerlin.loader.{module}\\n{name}\\n.".encode())
print(sorted({"jax", "keras", "tensorflow", "torch"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.strip() == "[]", result.stderr
