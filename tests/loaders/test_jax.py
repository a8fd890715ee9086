"""The JAX loader: 32-bit mode, devices, shardings and pytrees."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Batch, ListColumn, LoaderBase, ScalarColumn
from merlin.loader.ops import Padding
from tests.loaders.data import ROWS, ids, table

pytestmark = pytest.mark.heavy


@pytest.fixture
def jax(jax_loader):
    return pytest.importorskip("jax")


@pytest.fixture
def shard(jax):
    def shard(*spec, shape=(8,), explicit=False):
        kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
        mesh = jax.make_mesh(shape, ("data", "model")[: len(shape)], (kind,) * len(shape))
        return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))

    return shard


@pytest.fixture(params=["direct", "public"])
def either_transfer(request, jax, monkeypatch):
    from merlin.loader.frameworks.jax import device_put as jax_transfer

    if request.param == "public":
        monkeypatch.setattr(jax_transfer, "_direct_put", lambda: None)
    else:
        assert jax_transfer._direct_put(), "this JAX has changed, and loading has become slower"


@pytest.mark.parametrize(
    "values",
    [[5, 2**32 + 5], [0, -(2**31) - 1], [[5], [2**31]], pa.array([1, 2**64 - 1], pa.uint64())],
)
def test_an_integer_that_does_not_fit_is_an_error(jax_loader, values):
    loader = jax_loader(pa.table({"item": values}), 1)
    next(loader)
    with pytest.raises(OverflowError, match=r"'item' holds .*jax_enable_x64.*HashBucket"):
        next(loader)


@pytest.mark.usefixtures("either_transfer")
def test_x64_keeps_wide_types(jax, jax_loader):
    source = pa.table({"id": [2**60 + 1], "hash": pa.array([2**64 - 1], pa.uint64()), "x": [0.1]})
    with jax.enable_x64():
        features, _ = next(jax_loader(source, 1))
        assert {name: each.tolist() for name, each in features.items()} == source.to_pydict()


@pytest.mark.usefixtures("either_transfer")
def test_arrays_are_committed_only_to_a_device_that_was_named(jax, jax_loader, data):
    devices = jax.devices()
    named = jax_loader(data, 4, device=devices[3]).peek()
    assert {(each.device, each.committed) for each in jax.tree.leaves(named)} == {
        (devices[3], True)
    }
    for device in devices[0], devices[2]:
        with jax.default_device(device):
            label = jax_loader(data, 4).peek()[1]
        assert (label.device, label.committed) == (device, False)


@pytest.mark.usefixtures("either_transfer")
@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (["data"], {}),
        (["data"], {"explicit": True}),
        ([], {}),
        (["data", "model"], {"shape": (4, 2)}),
    ],
)
def test_a_sharding_lays_batches_out_as_jax_would(jax, jax_loader, data, shard, spec, options):
    arguments = {"shuffle": True, "pad_last": True, "transforms": [Padding(2)]}
    loader = jax_loader(data, 8, device=shard(*spec, **options), **arguments)
    for (features, _), (batch, _) in zip(loader, LoaderBase(data, 8, **arguments), strict=True):
        for name, array in batch.to_dict().items():
            got = features[name]
            expected = jax.device_put(array, shard(*spec[: array.ndim], **options))
            assert (got.sharding, jax.typeof(got)) == (expected.sharding, jax.typeof(expected))
            assert len(got.addressable_shards) == 8
            for part in got.addressable_shards:
                assert np.array_equal(part.data, array[part.index])
        assert jax.jit(lambda x: x.sum())(features["id"]) == batch["id"].values.sum()


def test_a_sharding_needs_whole_dense_batches_that_divide(jax_loader, data, dense, shard):
    with pytest.raises(ValueError, match="pad_last or drop_last"):
        jax_loader(dense, 8, device=shard("data"))
    with pytest.raises(ValueError, match=r"'history' is ragged.*Padding"):
        jax_loader(data, 8, device=shard("data"), drop_last=True)
    with pytest.raises(ValueError, match=r"'id'.*\(12,\).*batch_size"):
        jax_loader(dense, 12, device=shard("data"), drop_last=True)


def test_a_sharding_takes_a_budget_of_tokens_only_with_pad_last(jax_loader, data, shard):
    options = {"device": shard("data"), "transforms": [Padding(3)], "max_tokens": {"history": 7}}
    with pytest.raises(ValueError, match="With max_tokens, only pad_last"):
        jax_loader(data, 8, drop_last=True, **options)
    steps = [features for features, _ in jax_loader(data, 8, pad_last=True, **options)]
    assert {(x["history"].shape, len(x["history"].devices())) for x in steps} == {((8, 3), 8)}
    assert [row for x in steps for row in np.asarray(x["id"])[x["__mask__"]]] == [*range(ROWS)]


def test_a_loader_with_a_device_or_sharding_pickles(jax, jax_loader, dense, shard):
    for device in jax.devices()[5], shard("data"):
        loader = jax_loader(dense, 8, device=device, drop_last=True)
        copy = pickle.loads(pickle.dumps(loader))
        assert copy.peek()[1].sharding == loader.peek()[1].sharding
        assert ids(copy) == list(range(16))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_jitted_step_compiles_once(jax, jax_loader, data, shard, sharded):
    traces = []

    @jax.jit
    def step(features, label):
        traces.append(None)
        return (features["history"].sum(1) * features["__mask__"]).sum()

    device = shard("data") if sharded else None
    loader = jax_loader(data, 8, True, transforms=[Padding(3)], pad_last=True, device=device)
    total = sum(int(step(*each)) for each in loader.epochs(2))
    assert total == 2 * sum(row * (row % 4) for row in range(ROWS))
    assert len(traces) == step._cache_size() == 1


def test_donating_a_batch_changes_no_other(jax, jax_loader):
    steps = list(jax_loader(table(40_000), 16_384))
    negated = jax.jit(lambda x: -x, donate_argnums=0)(steps[0][0]["id"])
    assert np.array_equal(negated, -np.arange(16_384))
    assert ids(steps[1:]) == list(range(16_384, 40_000))


def test_list_columns_pass_through_jit(jax, jax_loader):
    rows = [[[1], [2, 3]], [], [[4]]]
    column = next(jax_loader(pa.table({"x": rows}), 3, lists="columns"))[0]["x"]
    doubled = jax.jit(lambda x: x.with_values(x.values.with_values(2 * x.values.values)))(column)
    assert doubled.to_list() == [[[2], [4, 6]], [], [[8]]]


def test_a_batch_is_a_pytree_with_one_structure(jax, dense):
    total = jax.jit(lambda batch: (batch["id"].values.sum(), batch.num_rows, batch))
    results = [total(batch) for batch, _ in LoaderBase(dense, 10, drop_last=True)]
    assert [(int(ids), int(rows)) for ids, rows, _ in results] == [(45, 10), (145, 10)]
    assert results[1][2]["id"].to_list() == list(range(10, 20))
    assert total._cache_size() == 1


def test_tree_functions_keep_validity_strings_and_extras(jax):
    columns = {"z": ScalarColumn([1.0, 2.0], [True, False]), "a": ListColumn(["p"], [0, 0, 1])}
    batch = Batch(columns, extras={"scale": 2.0})
    same = jax.tree.map(lambda leaf: leaf, batch)
    assert (list(same), same.num_rows, same.extras) == (["z", "a"], 2, {"scale": 2.0})
    assert (same["z"].valid.tolist(), same["a"].to_list()) == ([True, False], [[], ["p"]])
    assert jax.tree.leaves(jax.tree.map(np.size, batch)) == [2, 2, 1, 3, 1]


def test_grad_and_vmap_work_on_a_batch(jax):
    batch = Batch({"x": jax.numpy.array([1.0, 2.0])})
    assert jax.grad(lambda b: (b["x"].values ** 2).sum())(batch)["x"].to_list() == [2, 4]
    assert jax.vmap(lambda row: row["x"].values + 1)(batch).tolist() == [2, 3]


@pytest.mark.parametrize("fault", ["reversed parts", "new signature"])
def test_rows_keep_their_order_if_jaxs_private_transfer_changes(
    jax_loader, shard, monkeypatch, fault
):
    from merlin.loader.frameworks.jax import device_put as jax_transfer

    put = jax_transfer._direct_put()

    def changed(abstract, sharding, parts, *rest):
        if fault == "new signature":
            raise TypeError(fault)
        return put(abstract, sharding, parts[::-1], *rest)

    monkeypatch.setattr(jax_transfer, "_direct_put", lambda: changed)
    loader = jax_loader({"id": np.arange(16)}, 16, drop_last=True, device=shard("data"))
    assert next(loader)[0]["id"].tolist() == list(range(16))
