import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from merlin.loader.ops import EmbeddingOperator
from tests.tables import kinds
from tests.tables.reference import apply, dataset

pytestmark = pytest.mark.heavy

TABLE = np.arange(32, dtype=np.float32).reshape(8, 4)
LISTS = [[0, 7, 7], [], [-1, 3], [-1], [5, 1, 2, 6]]
WEIGHTS = [[0.5, 1, 2], [], [4, 3], [1], [1, 2, 3, 4]]


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


@pytest.mark.parametrize("make", [np.asarray, kinds.tf_variable, kinds.tf_sharded_variable])
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("weighted", [False, True])
def test_pooling_matches_safe_embedding_lookup_sparse(tf, make, combiner, weighted):
    ids = tf.ragged.constant(LISTS, tf.int64).to_sparse()
    weights = tf.ragged.constant(WEIGHTS).to_sparse() if weighted else None
    expected = tf.nn.safe_embedding_lookup_sparse(tf.constant(TABLE), ids, weights, combiner)
    operator = EmbeddingOperator(make(TABLE), combiner=combiner, weights="w" if weighted else None)
    assert_allclose(apply(operator, id=LISTS, w=WEIGHTS), expected, rtol=1e-5)


@pytest.mark.parametrize("shards", [1, 3])
def test_the_tables_of_tpu_embedding_for_serving(tf, shards):
    def in_shards(create, **options):
        return kinds.tf_sharded_variable(TABLE) if options["name"] == "video" else create(**options)

    api = tf.tpu.experimental.embedding
    video = api.TableConfig(8, 4, tf.constant_initializer(TABLE), combiner="mean", name="video")
    serving = api.TPUEmbeddingForServing(api.FeatureConfig(video), optimizer=None)
    with tf.variable_creator_scope(
        lambda create, **options: (
            in_shards(create, **options)
            if shards > 1 and options.get("name")
            else create(**options)
        )
    ):
        table = serving.embedding_tables[video]
    assert len(getattr(table, "variables", [table])) == shards
    lists = [[0], [0, 1], [7, 3, 4]]
    expected = serving(tf.ragged.constant(lists, tf.int64).to_sparse())
    assert_allclose(apply(EmbeddingOperator(table, combiner="mean"), id=lists), expected, rtol=1e-6)


def test_vectors_are_plain_data(tf):
    table = kinds.tf_variable(TABLE)
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(apply(EmbeddingOperator(table), id=[1]).values)
    assert tape.gradient(total, table) is None


def test_a_layer_that_is_not_built_yet_works_in_a_tf_dataset(tf):
    layer = tf.keras.layers.Embedding(8, 4)
    loader = kinds.loader_class("tensorflow")(
        dataset(id=[[3, 1], []]), 2, transforms=[EmbeddingOperator(layer)]
    )
    ((features,),) = loader.to_tf_dataset()
    assert features["embeddings"].to_list() == [layer.get_weights()[0][[3, 1]].tolist(), []]


@pytest.mark.parametrize("dtype", ["float64", "int8"])
def test_tables_of_other_types(dtype):
    table = kinds.tf_variable(TABLE, dtype)
    assert_array_equal(
        apply(EmbeddingOperator(table), id=[7]), TABLE[[7]].astype(dtype), strict=True
    )
    assert_array_equal(
        apply(EmbeddingOperator(table, combiner="sum"), id=[[7] * 9]), TABLE[[7]] * 9
    )
