"""Rows that are mixed on a device come in the host's batches."""

import pickle

import numpy as np
import pytest

from merlin.loader import ColumnSchema, Dataset, ListColumn, LoaderBase, ScalarColumn, Schema
from merlin.loader.arrays.device import device_of, is_device_array
from merlin.loader.columns.leaves import all_offsets, leaf
from merlin.loader.dataset.dataset import contents_of
from tests.device.samples import (
    assert_same,
    assert_same_batches,
    both,
    downloads,
    read_onto,
    to_device,
)

NULLS = {"item": 7, "history": 0}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True},
        {"shuffle": True, "buffer_size": 1, "pad_last": True},
        {"shuffle": True, "buffer_size": 1, "parts_per_chunk": 2, "drop_last": True},
        {"shuffle": True, "global_size": 3, "global_rank": 1},
    ],
    ids=str,
)
@pytest.mark.heavy  # array-api-strict checks every call, which is slow.
def test_files_give_the_hosts_batches(device, files, options):
    host = Dataset(files, targets="label", fill_null=NULLS)
    assert_same_batches(host, read_onto(device, host), 37, **options)


def test_operators_meet_the_columns_on_the_device(device, files):
    seen = {}

    def look(batch):
        seen.update(batch)
        return batch

    list(LoaderBase(read_onto(device, Dataset(files, fill_null=NULLS)), 99, transforms=[look]))
    for name, column in seen.items():
        for array in [leaf(column).stored, *all_offsets(column)]:
            assert is_device_array(array) == (name not in ("city", "words"))
    assert device_of(seen["id"].values) == device


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache": "memory"},
        {"dtypes": {"id": "float32"}},
        {"fill_null": 3},
        {"filters": [("id", ">", 30), ("flag", "==", True)]},
    ],
    ids=str,
)
def test_device_arrays_give_the_batches_of_host_arrays(device, options):
    assert_same_batches(*both(device, **options), 37, shuffle=True)


def test_splits_and_heads_choose_the_hosts_rows_without_copying_any_back(device):
    host, moved = (each.split([0.7, 0.3], seed=4)[0].head(50) for each in both(device))
    reader = contents_of(moved).reader(moved.schema)
    with downloads(device) as sizes:
        group = reader.read(0)
    assert sizes == []
    assert_same(group, contents_of(host).reader(host.schema).read(0))


@pytest.mark.parametrize("shuffle", [False, True])
def test_arrays_of_several_groups_are_cut_alike(device, shuffle):
    ids = np.arange(70_001)
    columns = {"id": ScalarColumn(ids), "list": ListColumn(ids[:-1], np.arange(70_002) // 2 * 2)}
    moved = Dataset({name: to_device(column, device) for name, column in columns.items()})
    assert_same_batches(Dataset(columns), moved, 30_000, shuffle=shuffle, buffer_size="2MB")


def test_a_state_from_the_host_resumes_on_the_device_with_other_ranks(device):
    host, moved = both(device)
    first = LoaderBase(host, 16, shuffle=True)
    next(first)
    rests = []
    for dataset in host, moved:
        loader = LoaderBase(dataset, 20, shuffle=True, global_size=2, global_rank=1)
        loader.load_state_dict(first.state_dict())
        rests.append(list(loader))
    first.stop()
    assert len(rests[0]) == 3
    assert_same(rests[1], rests[0])


def test_peeking_and_pickling_keep_the_batches(strict, files):
    host = Dataset(files, fill_null=NULLS)
    loader = pickle.loads(pickle.dumps(LoaderBase(read_onto(strict, host), 99, shuffle=True)))
    expected = list(LoaderBase(host, 99, shuffle=True))
    assert_same(loader.peek(), expected[0])
    assert_same(list(loader), expected)


def test_writing_to_a_batch_leaves_the_arrays_alone(device):
    loader = LoaderBase(Dataset({"id": device.put(np.arange(4))}), 4)
    for _ in range(2):
        ((features, _),) = loader
        assert features["id"].to_list() == [0, 1, 2, 3]
        features["id"].values[:] = 9


def test_a_null_label_is_refused(device):
    column = to_device(ScalarColumn([5, 6], valid=[True, False]), device)
    with pytest.raises(ValueError, match="'count' has nulls"):
        list(LoaderBase(Dataset({"count": column}, targets="count"), 2))
    ((features, _),) = LoaderBase(Dataset({"count": column}), 2)
    assert features["count"].to_list() == [5, 0]


def test_lists_of_a_declared_length_are_dense(device):
    def batches(offsets):
        column = to_device(ListColumn([1.0, 2, 3, 4], offsets, [True, False, True, True]), device)
        schema = Schema([ColumnSchema("a", shape=(None, 2))])
        return list(LoaderBase(Dataset({"a": column}, schema=schema, fill_null=9), 2))

    ((features, _),) = batches([0, 2, 4])
    assert (features["a"].shape, features["a"].to_list()) == ((2, 2), [[1, 9], [3, 4]])
    with pytest.raises(ValueError, match="Row 0 has a list of 3 values"):
        batches([0, 3, 4])


@pytest.mark.parametrize("offsets", [[0, 2, 9], [1, 2, 3], [0, 4, 3]])
def test_wrong_offsets_are_refused(device, offsets):
    arrays = {"a__values": device.put(np.arange(3)), "a__offsets": device.put(np.array(offsets))}
    with pytest.raises(ValueError, match="offsets must start at 0") as caught:
        Dataset(arrays)
    assert "'a'" in caught.value.__notes__[0]


def test_columns_on_a_device_behave_like_series(device):
    host = ListColumn(np.arange(12).reshape(6, 2), [0, 2, 2, 6], valid=[True] * 5 + [False])
    column = to_device(host, device)
    assert (column.dtype, column.shape, repr(column)) == (host.dtype, host.shape, repr(host))
    for rows in slice(1, None), slice(None, None, -1), [2, 0, 2]:
        assert is_device_array(column[rows].values)
        assert_same(column[rows], host[rows])
