"""Each operator gives on a device what it gives on the host."""

import numpy as np
import pytest

from merlin.loader import Dataset, ListColumn, LoaderBase, ScalarColumn, ops
from merlin.loader.arrays.device import is_device_array
from merlin.loader.columns.backends import backend_of
from merlin.loader.sharded import SGD, ShardedEmbedding
from tests.device.samples import (
    IDS,
    VECTORS,
    assert_same,
    assert_same_batches,
    both,
    downloads,
    read_onto,
    to_device,
)
from tests.sharded.cases import one_feature

ID_COLUMNS = ["item", "hash", "history", "visits"]
NUMBERS = ["item", "price", "point", "dwell"]
ON_DEVICE = [
    [ops.Padding(3)],
    [ops.Padding(4, 9, side="left", keep="last", mask=True)],
    [ops.Clip(2, 6, columns=NUMBERS)],
    [ops.Clip(max_value=2**63 + 5, columns="hash")],
    [ops.LogOp(columns=[*NUMBERS, "flag"])],
    [ops.Normalize(1.5, 2, columns=NUMBERS), ops.Normalize([1, 2], [3, 4], columns="point")],
    [ops.FillMissing(3, columns=NUMBERS)],
    [ops.Cast("float32", columns=[*NUMBERS, "hash"]), ops.Cast("int8", columns="visits")],
    [ops.Cast("int16", columns="dwell"), ops.Cast(bool, columns=["item", "point"])],
    [ops.Bucketize([0.5, 2, 2, 7], columns=[*NUMBERS, "hash"])],
    [ops.HashBucket(1000, columns=ID_COLUMNS), ops.HashBucket(2**63, columns="id")],
    [ops.Categorify(IDS, columns=ID_COLUMNS), ops.Categorify([], 0, 5, columns="id")],
    [ops.Stack("both", columns=["history", "dwell"]), ops.Stack("x", columns=["id", "price"])],
    [ops.Rename({"item": "product"})],
]
THROUGH_HOST = [
    [ops.Cast(str, columns="history"), ops.Padding(2)],
    [ops.Bucketize([1], columns="flag")],
    [ops.NegativeSampler(np.arange(99), 2, "others", columns=["item", "history"])],
    [ops.EmbeddingOperator(VECTORS, "history", combiner="mean", weights="dwell")],
    [ops.EmbeddingOperator(VECTORS, "item"), ops.Stack("x", columns=["id", "label"])],
]


def lookup(table, key, ids=None, **options):
    vectors = table if ids is None else table[: len(ids), :]
    return ops.EmbeddingOperator(vectors, key, id_lookup_table=ids, **options)


def without_downloads(device, dataset, transforms):
    """A group, transformed twice: the first lookup checks its ids on the host."""
    config = LoaderBase(dataset, 16, transforms=transforms)._runtime.config
    group = config.reader.read(0)
    config.runner.run(group)
    with downloads(device) as sizes:
        batch = config.runner.run(group)
    assert sizes == []
    assert {backend_of(column).device for column in batch.values()} == {device}


@pytest.mark.parametrize("transforms", ON_DEVICE + THROUGH_HOST, ids=repr)
def test_built_in_operators_agree_with_the_host(device, transforms):
    assert_same_batches(*both(device, 41), 32, transforms=transforms, pad_last=True)


@pytest.mark.heavy
def test_built_in_operators_copy_no_array_back(device):
    _, moved = both(device, 41)
    for transforms in ON_DEVICE:
        without_downloads(device, moved, transforms)


@pytest.mark.parametrize(
    ("values", "operator"),
    [
        ([1.0, -1.0], ops.LogOp(columns="x")),
        ([1, 300], ops.Cast("uint8", columns="x")),
        ([1.0, np.nan], ops.Cast("int64", columns="x")),
        ([1.0, np.nan], ops.Cast(bool, columns="x")),
        ([1.0, 1e300], ops.Cast("float32", columns="x")),
        ([1, 2**62], ops.Normalize(0, 1e-30, columns="x")),
        ([1, 2**62], ops.Stack("s", columns=["x", "y"])),
    ],
)
def test_bad_values_get_the_hosts_error(device, values, operator):
    messages = []
    for put in np.asarray, device.put:
        dataset = Dataset({"x": put(np.array(values)), "y": put(np.zeros(2))})
        with pytest.raises(ValueError, match="'x'") as caught:
            list(LoaderBase(dataset, 2, transforms=[operator]))
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.heavy  # array-api-strict checks every call, which is slow.
@pytest.mark.parametrize("ids", [None, IDS], ids=["rows", "index"])
@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("item", {}),
        ("item", {"combiner": "sum"}),
        ("history", {}),
        ("history", {"max_sequence_length": 3}),
        ("history", {"combiner": "mean"}),
        ("history", {"combiner": "sqrtn", "weights": "dwell"}),
        ("visits", {}),
        ("visits", {"combiner": "sqrtn"}),
    ],
    ids=str,
)
def test_lookups_agree_with_the_kernels(device, key, options, ids):
    host, moved = both(device, 41, columns=[key, "dwell"], fill_null=0)
    options = options | {"unknown_value": [1, 2, 3]}
    expected = list(LoaderBase(host, 32, transforms=[lookup(VECTORS, key, ids, **options)]))
    transforms = [lookup(device.put(VECTORS), key, ids, **options)]
    without_downloads(device, moved, transforms)
    for dataset in host, moved:
        assert_same(list(LoaderBase(dataset, 32, transforms=transforms)), expected)


@pytest.mark.parametrize("options", [{}, {"combiner": "mean"}, {"max_sequence_length": 2}], ids=str)
def test_padded_ids_are_looked_up_and_the_vectors_worked_on(device, options):
    def batches(dataset, table):
        padded = [ops.Padding(3, 5), lookup(table, "history", IDS, **options)]
        transforms = [*padded, ops.Clip(0, columns="embeddings")]
        return list(LoaderBase(dataset, 32, transforms=transforms))

    host, moved = both(device, 41, columns=["history"], fill_null=0)
    assert_same(batches(moved, device.put(VECTORS)), batches(host, VECTORS))


def test_string_ids_reach_a_table_on_the_device(device, files):
    def batches(dataset, table):
        operator = lookup(table, "words", ["bc", "z"], combiner="sum")
        return list(LoaderBase(dataset, 99, transforms=[operator]))

    host = Dataset(files, columns=["id", "words"])
    assert_same(batches(read_onto(device, host), device.put(VECTORS)), batches(host, VECTORS))


def test_a_long_list_is_pooled_and_its_infinity_spoils_no_other(device):
    table = np.array([[1.0], [np.inf]])
    ids = Dataset({"ids": [[0] * 5000, [1], [], [0, 0]]})
    operator = lookup(device.put(table), "ids", combiner="sum")
    ((features, _),) = LoaderBase(ids, 4, transforms=[operator])
    assert features["embeddings"].to_list() == [[5000], [np.inf], [0], [2]]


@pytest.mark.parametrize("dtype", ["f2", "f8", "i1", "u8", "?"])
def test_a_table_of_any_type_and_layout_is_pooled(device, dtype):
    if dtype == "f2" and device.library != "cupy":
        pytest.skip("the array API has no float16")

    def batches(put):
        table = put(np.abs(VECTORS * 9).astype(dtype).T).T[:, ::2]
        operator = lookup(table, "ids", IDS, combiner="mean", unknown_value=1)
        ids = Dataset({"ids": [[IDS[0], 99, None, IDS[7]], [], [IDS[3]], [], []]})
        return list(LoaderBase(ids, 3, transforms=[operator]))

    assert_same(batches(device.put), batches(np.asarray))


def test_a_negative_id_is_not_taken_for_a_huge_one(device):
    operator = lookup(device.put(VECTORS), "id", np.array([2**64 - 1, 4], np.uint64))
    loader = LoaderBase(Dataset({"id": [4, -1]}), 2, transforms=[operator]).epochs(2)
    for features, _ in loader:
        assert features["embeddings"].to_list() == [VECTORS[1].tolist(), [0, 0, 0]]


@pytest.mark.parametrize(
    ("ids", "options", "error"),
    [
        (np.array([1, 50]), {}, IndexError),
        (np.array([1, 2**63], np.uint64), {}, IndexError),
        (np.array([1, 3]), {"ids": [1, 2], "on_unknown": "raise"}, KeyError),
    ],
)
def test_ids_that_the_table_lacks_are_named(device, ids, options, error):
    operator = lookup(device.put(VECTORS), "id", **options)
    list(LoaderBase(Dataset({"id": [1]}), 1, transforms=[operator]))
    with pytest.raises(error, match=f"'id' has .*{ids[1]}"):
        list(LoaderBase(Dataset({"id": device.put(ids)}), 2, transforms=[operator]))


def test_weights_must_match_their_ids(device):
    dataset = Dataset({"id": [[1, 2], [3]], "w": [[1.0], [2.0, 3.0]]})
    operator = lookup(device.put(VECTORS), "id", combiner="sum", weights="w")
    with pytest.raises(ValueError, match="Each id needs one weight"):
        list(LoaderBase(dataset, 2, transforms=[operator]))


def test_row_shards_on_a_device_are_refused(device):
    with pytest.raises(TypeError, match="concatenate"):
        ops.EmbeddingOperator([device.put(VECTORS)] * 2)


def test_a_users_operator_stays_on_the_device_and_harms_no_other_branch(device):
    def double(batch):
        values = batch["id"].values
        values *= 2
        return {"twice": ScalarColumn(values)}

    def check(batch):
        assert is_device_array(batch["twice"].values)
        return batch

    graph = (["id"] >> ops.Rename({}) >> double >> check) + ["id"]
    loader = LoaderBase(Dataset({"id": device.put(np.arange(3))}), 3, transforms=graph)
    ((features, _),) = loader
    assert (features["id"].to_list(), features["twice"].to_list()) == ([0, 1, 2], [0, 2, 4])
    assert loader.output_schema["twice"].dtype == np.int64


def test_ids_on_a_device_are_routed_to_sharded_tables(device):
    sharded, column = ShardedEmbedding(one_feature(), SGD(0.1), 3), ListColumn([4, 0, 7], [0, 2, 3])
    dataset = Dataset({"ids": to_device(column, device)})
    ((features, _),) = LoaderBase(dataset, 2, transforms=[ops.Preprocess(sharded)])
    assert_same(sharded.lookup(features["routed"]), sharded.lookup({"ids": column}))
