"""Tables that are being trained, beside constant ones."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from merlin.loader import LoaderBase, Operator, ops
from merlin.loader.arrays import to_numpy
from merlin.loader.ops import EmbeddingOperator
from merlin.loader.sharded import SGD, FeatureConfig, ShardedEmbedding, TableConfig
from tests.tables import kinds
from tests.tables.reference import dataset

pytestmark = pytest.mark.heavy

TABLE = np.arange(32, dtype=np.float32).reshape(8, 4)
ADD_ONE = {
    kinds.torch_tensor: lambda table: table.add_(1),
    kinds.torch_embedding: lambda table: table.weight.data.add_(1),
    kinds.torch_shards: lambda table: [shard.weight.data.add_(1) for shard in table],
    kinds.tf_variable: lambda table: table.assign(table + 1),
    kinds.tf_sharded_variable: lambda table: [shard.assign(shard + 1) for shard in table.variables],
    kinds.keras_embedding: lambda table: table.set_weights([table.get_weights()[0] + 1]),
    kinds.keras_variable: lambda table: table.assign(table + 1),
}


@pytest.mark.parametrize("make", ADD_ONE)
@pytest.mark.parametrize("loader", kinds.LOADERS)
@pytest.mark.parametrize("combiner", [None, "mean"])
def test_an_update_shows_in_the_very_next_batch(make, loader, combiner):
    table = make(TABLE)
    operator = EmbeddingOperator(table, combiner=combiner)
    steps = kinds.loader_class(loader)(dataset(id=np.arange(8)), 2, transforms=[operator])
    for step in range(4):
        steps.peek()
        ADD_ONE[make](table)
        vectors = to_numpy(kinds.flat(next(steps)[0])["embeddings"])
        assert_array_equal(vectors, TABLE[2 * step : 2 * step + 2] + step + 1)


@pytest.mark.parametrize("loader", kinds.LOADERS)
def test_a_step_of_a_sharded_table_shows_in_the_very_next_batch(loader):
    table = TableConfig("table", 8, 4, initializer=TABLE)
    sharded = ShardedEmbedding([FeatureConfig("id", table)], SGD(1.0), shards=3)
    operator = EmbeddingOperator(sharded.table("table"))
    steps = kinds.loader_class(loader)(dataset(id=[5] * 3), 1, transforms=[operator])
    for step, (features, _) in enumerate(steps):
        assert_array_equal(to_numpy(kinds.flat(features)["embeddings"]), TABLE[[5]] - step)
        sharded.apply_gradients({"id": np.array([5])}, {"id": np.ones((1, 4), np.float32)})


class Doubles(Operator):
    def compute_output_schema(self, input_schema, col_selector):
        return input_schema

    def transform(self, col_selector, batch):
        return {name: column.values * 2 for name, column in batch.items()}


def test_a_live_column_can_be_passed_on_selected_and_renamed():
    looked_up = ["id"] >> EmbeddingOperator(kinds.torch_tensor(TABLE))
    graph = looked_up["embeddings"] >> ops.Rename({"embeddings": "v"}) >> ops.Padding(2)
    graph = graph >> (lambda batch: {"w": batch["v"]})
    batch, _ = next(LoaderBase(dataset(id=[3, 1]), 2, transforms=graph))
    assert_array_equal(batch["w"].values, TABLE[[3, 1]])


@pytest.mark.parametrize(
    ("ids", "work"),
    [
        ([[1]], ops.Padding(2)),
        ([1], ops.Cast("float16")),
        ([1], ops.Clip(0, 1)),
        ([1], ops.LogOp()),
        ([1], ops.Normalize(1, 2)),
        ([1], ops.FillMissing(0)),
        ([1], ops.Bucketize([1])),
        ([1], Doubles()),
        ([1], lambda batch: {"twice": batch["embeddings"].values * 2}),
        ([1], lambda batch: {"copy": np.asarray(batch["embeddings"])}),
        ([1], lambda batch: {"backwards": batch["embeddings"][::-1]}),
    ],
)
def test_work_on_a_live_column_is_refused_when_the_loader_is_built(ids, work):
    graph = (["id"] >> EmbeddingOperator(kinds.torch_tensor(TABLE)))["embeddings"] >> work
    with pytest.raises(TypeError, match=r"'embeddings' comes from a table that is being trained"):
        LoaderBase(dataset(id=ids), 1, transforms=graph)


@pytest.mark.parametrize("make", [kinds.tf_tensor, kinds.jax_array, kinds.jax_blocks])
def test_later_operators_can_use_a_constant_table(make):
    chain = [EmbeddingOperator(make(TABLE)), ops.Padding(2), ops.Clip(0, 9, columns=["embeddings"])]
    batch, _ = next(LoaderBase(dataset(id=[[2]]), 1, transforms=chain))
    assert batch["embeddings"].to_list() == [[[8, 9, 9, 9], [0, 0, 0, 0]]]
