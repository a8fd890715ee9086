"""Every kind of table, under every loader."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from merlin.loader import ColumnSelector
from merlin.loader.arrays import to_numpy
from merlin.loader.ops import EmbeddingOperator
from tests.tables import kinds
from tests.tables.reference import Reference, apply, dataset

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:None of the first ids")]
every_table = pytest.mark.parametrize("make", kinds.TABLES)
every_loader = pytest.mark.parametrize("loader", kinds.LOADERS)

TABLE = np.random.default_rng(0).integers(-99, 99, (8, 4)).astype(np.float32)
UNKNOWN = np.float32([0.5, 1, 2, 3])
IDS = [2**40 + row for row in (7, 6, 5, 4, 3, 2, 1, 0)]
# Positions in IDS, of which 9 is unknown. The second batch of three has no id at all.
KEYS = {
    "scalar": [3, 9, 3, None, None, None, 7],
    "dense": [[0, 1], [9, 2], [5, 5], [None, None], [None, None], [None, None], [6, None]],
    "list": [[4, 9, 4, 0], [], [7, None, 1], [], [], [], [2, 3, 5, 6]],
}
WEIGHTS = [[0.5, 2, 1, -1], [], [1, 9, -1], [], [], [], [1, 2, 3, 4]]


def as_ids(keys, indexed):
    if isinstance(keys, list):
        return [as_ids(key, indexed) for key in keys]
    if keys is None:
        return None
    return 2**40 + keys if indexed else -1 if keys == 9 else keys


def cases(indexed):
    """The key column, the options and the expected vectors of each lookup."""
    reference = Reference(TABLE, IDS if indexed else None, UNKNOWN)
    keys = {name: as_ids(rows, indexed) for name, rows in KEYS.items()}
    yield "scalar", {}, reference.vectors(keys["scalar"])
    yield "dense", {}, reference.sequences(keys["dense"], 2)
    yield "list", {}, np.concatenate([reference.vectors(row) for row in keys["list"]])
    yield "list", {"max_sequence_length": 3}, reference.sequences(keys["list"], 3)
    for combiner in ("sum", "mean", "sqrtn"):
        for name in ("dense", "list"):
            yield name, {"combiner": combiner}, reference.pooled(keys[name], combiner)
        options = {"combiner": combiner, "weights": "weights"}
        yield "list", options, reference.pooled(keys["list"], combiner, WEIGHTS)


@every_table
@every_loader
@pytest.mark.parametrize("indexed", [False, True])
def test_every_key_shape_and_combiner(make, loader, indexed):
    types = {"scalar": pa.int64(), "dense": pa.list_(pa.int64(), 2), "list": pa.list_(pa.int64())}
    columns = {name: pa.array(as_ids(KEYS[name], indexed), types[name]) for name in KEYS}
    table, ids, nodes, expected = make(TABLE), IDS if indexed else None, [], {}
    for key, options, vectors in cases(indexed):
        name = f"{key} {options}"
        operator = EmbeddingOperator(table, key, name, ids, unknown_value=UNKNOWN, **options)
        nodes.append((ColumnSelector(key) >> operator)[name])
        expected[f"{name}__values" if key == "list" and not options else name] = vectors
    data = dataset(weights=WEIGHTS, **columns)
    steps = kinds.loader_class(loader)(data, 3, transforms=sum(nodes))
    batches = [kinds.flat(features) for features, _ in steps]
    native = type(batches[0]["list {}__offsets"])
    for name, vectors in expected.items():
        assert all(type(batch[name]) is native for batch in batches)
        found = np.concatenate([to_numpy(batch[name]) for batch in batches])
        assert found.dtype == np.float32
        assert_allclose(found, vectors, rtol=1e-5, err_msg=name)


@every_table
@every_loader
def test_reversed_ids(make, loader):
    ids = np.arange(100_000)[::-1]
    table = make(np.stack([ids, -ids], axis=1).astype(np.float32))
    operator = EmbeddingOperator(table, id_lookup_table=ids)
    seen = 0
    for features, _ in kinds.loader_class(loader)(
        dataset(id=ids), 30_001, True, transforms=operator
    ):
        keys, vectors = (to_numpy(kinds.flat(features)[name]) for name in ("id", "embeddings"))
        assert_array_equal(vectors, np.stack([keys, -keys], axis=1))
        seen += len(keys)
    assert seen == len(ids)


@pytest.mark.parametrize("make", kinds.OF_ANY_TYPE)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_tables_pool_in_float32(make, dtype):
    table, options = make(TABLE, dtype), {"id_lookup_table": range(8), "unknown_value": 0.5}
    graph = (["id"] >> EmbeddingOperator(table, **options)) + (
        ["many"] >> EmbeddingOperator(table, "many", "sums", combiner="sum", **options)
    )
    data = dataset(id=[6, 8], many=[[1] * 4099, [8, 7]])
    for loader in kinds.LOADERS:
        features = kinds.flat(next(kinds.loader_class(loader)(data, 2, transforms=graph))[0])
        vectors, sums = to_numpy(features["embeddings"]), to_numpy(features["sums"])
        assert vectors.dtype == (np.float16 if dtype == "float16" else np.float32)
        assert_array_equal(vectors, [TABLE[6], [0.5] * 4])
        assert sums.dtype == np.float32
        assert_array_equal(sums, [TABLE[1] * 4099, TABLE[7] + 0.5])


@every_table
def test_an_unknown_value_of_nan_reaches_only_its_own_bags(make):
    operator = EmbeddingOperator(
        make(TABLE), "id", "embeddings", IDS, False, np.nan, combiner="sum"
    )
    pooled = apply(operator, id=[[IDS[0]], [5, IDS[1]], []]).cpu().values
    assert_array_equal(pooled, [TABLE[0], [np.nan] * 4, [0] * 4])


@pytest.mark.parametrize("make", [kinds.torch_shards, kinds.tf_variable, kinds.jax_array])
def test_an_operator_can_be_pickled(make):
    operator = pickle.loads(pickle.dumps(EmbeddingOperator(make(TABLE))))
    assert_array_equal(apply(operator, id=[5, 1]), TABLE[[5, 1]])


@pytest.mark.parametrize("make", [kinds.torch_tensor, kinds.tf_variable, kinds.jax_array])
def test_a_tensor_that_is_not_a_table_is_refused(make):
    with pytest.raises(ValueError, match=r"2-D array.*\(4,\)"):
        EmbeddingOperator(make(TABLE[0]))
