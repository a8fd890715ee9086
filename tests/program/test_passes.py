"""What a graph is bound to, and what the passes make of that."""

import pickle

import numpy as np
import pytest

from merlin.loader import Batch, ColumnSelector, Dataset, LoaderBase, Tags, ops
from merlin.loader.program.fusion import Fused, fuse
from merlin.loader.program.passes import prune, sources, split, then, without
from merlin.loader.program.runner import Runner
from tests.graph.running import load

DATA = {
    "a": [1.0, 4.0],
    "b": [2.0, 8.0],
    "id": [5, 6],
    "huge": np.array([2**63, 1], np.uint64),
    "word": ["x", "y"],
    "y": [0, 1],
}
GRAPH = (["a", "b"] >> ops.Clip(0, 3) >> ops.Stack("both")) + (["id"] >> ops.HashBucket(9))


def program_of(graph, data=DATA, targets=None):
    return LoaderBase(Dataset(data, targets=targets), 2, transforms=graph)._runtime.config.program


def work(program):
    return [type(step.instruction).__name__ for step in program.steps]


def run(program, data=DATA):
    result = Runner(program).run(Batch({name: data[name] for name in program.inputs}))
    return {name: column.to_list() for name, column in result.items()}


def test_selecting_renaming_tagging_and_carrying_targets_add_no_step():
    graph = ["a", "b"] >> ops.Rename({"a": "c"}) >> ops.AddTags(Tags.USER)
    program = program_of((graph - ["b"]) + ["id"], targets="y")
    assert program.steps == ()
    assert run(program) == {"c": DATA["a"], "id": DATA["id"], "y": DATA["y"]}
    assert Tags.USER in program.output_schema["c"].tags


def test_columns_that_the_kernel_declines_leave_their_neighbours_fused():
    hashed = ["id", "word", "huge"] >> ops.HashBucket(9)
    graph = (["a"] >> ops.Clip(0) >> ops.AddTags("x") >> ops.Normalize(1, 2)) + hashed
    fused = fuse(program_of(graph))
    assert work(fused) == ["Hash", "Hash", "Fused"]
    assert [value.name for value in fused.steps[-1].makes] == ["a", "id"]


def test_a_value_that_the_kernel_declines_in_one_batch_leaves_the_others_to_it(monkeypatch):
    data, declined, real = {"a": [np.nan, 4.0], "b": [2.0, 8.0]}, [], Fused._steps_of
    program = program_of(["a", "b"] >> ops.Bucketize([3]), data)
    runner = Runner(program)
    runner.run(Batch(DATA))
    monkeypatch.setattr(Fused, "_steps_of", lambda *both: declined.append(both[1]) or real(*both))
    result = runner.run(Batch(data))
    assert (result["a"].to_list(), result["b"].to_list(), declined) == ([2, 1], [0, 1], [[0]])


def test_a_chain_of_any_length_is_fused():
    graph = ColumnSelector("a")
    for _ in range(200):
        graph >>= ops.Normalize(-1, 1)
    program = program_of(graph)
    assert set(work(fuse(program))) == {"Fused"}
    assert run(program) == {"a": [201, 204]}


def test_pruning_leaves_only_what_an_output_needs():
    program = program_of(GRAPH)
    pruned = prune(program, {"id": program.outputs["id"]})
    assert (list(pruned.inputs), work(pruned)) == (["id"], ["Hash"])
    assert run(pruned) == {"id": run(program)["id"]}
    assert sources(program)[program.outputs["both"]] == {"a", "b"}


def test_what_needs_an_absent_input_is_lost_and_says_why():
    left, lacks = without(program := program_of(GRAPH), {"b"})
    assert work(left) == ["Clamp", "Hash"]
    assert lacks[program.outputs["both"]].absent == {"b"}
    assert program.outputs["id"] not in lacks


def test_a_split_program_gives_the_same_when_it_is_joined_again():
    program = program_of(GRAPH + (["a"] >> ops.Rename({"a": "raw"})))
    first, rest = split(program, {"a"}, lambda step: True)
    assert (work(first), work(rest)) == (["Clamp"], ["Clamp", "StackColumns", "Hash"])
    assert run(rest, DATA | run(first)) == run(program)
    first, rest = split(program, set(program.inputs), lambda step: len(step.reads) == 1)
    assert work(rest) == ["StackColumns"]
    assert run(then(first, rest)) == run(program)


def test_a_pickled_runner_holds_no_address_and_no_hash_table():
    ids = np.arange(50_000) * 7
    runner = Runner(program_of(["id"] >> ops.Categorify(ids), {"id": [7, 8]}))
    assert runner.run(Batch({"id": [7, 8]}))["id"].to_list() == [2, 0]
    stored = pickle.dumps(runner)
    del runner
    assert len(stored) < 2.5 * ids.nbytes
    assert pickle.loads(stored).run(Batch({"id": [14, 8]}))["id"].to_list() == [3, 0]


@pytest.mark.parametrize("first", [True, False])
def test_the_branch_that_tags_a_column_describes_it(first):
    branches = [["a"] >> ops.AddTags("mine"), ["a", "b"] >> ops.Clip(0, columns="b")]
    assert "mine" in program_of(sum(branches[:: 1 if first else -1])).output_schema["a"].tags


def test_a_column_that_is_dropped_after_an_operator_is_still_read():
    """The columns that are read decide the order of a shuffle."""
    program = program_of((["a", "b"] >> ops.Clip(0, columns="a"))["a"])
    assert list(program.inputs) == ["a", "b"]


def test_two_names_for_one_value_share_no_memory():
    result = load(DATA, ["a"] + (["a"] >> ops.Rename({"a": "c"})))
    assert not np.shares_memory(result["a"].values, result["c"].values)
