"""What holds between the engines, and for the tables that each gives to `EmbeddingOperator`."""

import numpy as np
import pytest

from merlin.loader import Batch
from merlin.loader.ops import EmbeddingOperator
from merlin.loader.sharded import Adam, ShardedEmbedding
from tests.sharded.adapters import JaxEngine, KerasEngine
from tests.sharded.cases import IDS, VIDEO, assert_close, one_feature, state, tpu_features, train
from tests.sharded.engines import ENGINES

pytestmark = pytest.mark.heavy


def test_a_checkpoint_is_handed_from_engine_to_engine(tmp_path):
    reference = ShardedEmbedding(tpu_features(), Adam(0.1))
    reference.save(tmp_path)
    engines = [each.values[0] for each in ENGINES]
    for turn, engine in enumerate([*engines[1:], *engines[-2::-1]]):
        sharded = engine(tpu_features(["mod", "div", "table"][turn % 3]), Adam(0.1), 2 + turn % 2)
        sharded.load(tmp_path)
        assert train(sharded, IDS) == pytest.approx(train(reference, IDS))
        sharded.save(tmp_path)
        assert_close(state(sharded), state(reference))


@pytest.mark.parametrize("combiner", [None, "mean"])
@pytest.mark.parametrize("engine", [JaxEngine, KerasEngine])
def test_an_operator_gives_what_it_gives_for_a_plain_array(engine, sharding, combiner):
    def embedded(table):
        ids = np.arange(8)[::-1] * 10
        operator = EmbeddingOperator(table, id_lookup_table=ids, unknown_value=7, combiner=combiner)
        batch = Batch({"id": [[70, 5, None], [], [0, 0, 30, 60], [10, 20, 40, 50]]})
        return (["id"] >> operator).transform(batch)["embeddings"].cpu().values

    ours = engine(one_feature(sharding=sharding), None, 3)
    table = (
        ours.sharded.table("table", ours.state)
        if engine is JaxEngine
        else ours.layer.table("table")
    )
    assert_close(embedded(table), embedded(VIDEO))
