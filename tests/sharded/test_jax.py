"""What is particular to the JAX engine, on 8 CPU devices."""

import math
import re
import warnings

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Batch, Dataset, LoaderBase
from merlin.loader.errors import SkippedStepWarning
from merlin.loader.ops import EmbeddingOperator, Preprocess
from merlin.loader.sharded import (
    FTRL,
    SGD,
    Adagrad,
    Adam,
    FeatureConfig,
    ShardedEmbedding,
    TableConfig,
)
from tests.processes import free_port, run
from tests.sharded.adapters import JaxEngine, cpu_mesh
from tests.sharded.cases import (
    IDS,
    VIDEO,
    assert_close,
    one_feature,
    state,
    tpu_features,
    train,
    with_ids,
)
from tests.sharded.click_model import DIM, TABLES, click_features, clicks
from tests.xla import as_users_compile

pytestmark = pytest.mark.heavy
LARGE = 80_021


@pytest.fixture(scope="module")
def jax():
    return pytest.importorskip("jax")


def squared_norm_step(jax, sharded):
    def step(state, routed):
        return sharded.apply_gradients(state, routed, sharded.lookup(state, routed))

    return jax.jit(step, donate_argnums=0)


def test_a_dlrm_compiles_once_and_trains_as_on_the_numpy_engine(jax):
    from merlin.loader.jax import Loader

    jnp, rng = jax.numpy, np.random.default_rng(0)

    def loss(dense, activations, price, click, mask):
        vectors = [jnp.tanh(price[:, None] * dense["bottom"]), *map(activations.get, names)]
        stacked = jnp.stack(vectors, axis=1)
        dots = (stacked @ stacked.mT).reshape(len(click), -1)
        logits = jnp.tanh(dots @ dense["hidden"]) @ dense["top"]
        return (mask * (jax.nn.softplus(logits) - click * logits)).sum() / mask.sum()

    @jax.jit
    def descend(dense, *arguments):
        dense_gradients, gradients = jax.grad(loss, (0, 1))(dense, *arguments)
        return jax.tree.map(lambda w, g: w - 0.1 * g, dense, dense_gradients), gradients

    def step(dense, tables, routed, *batch):
        dense, gradients = descend(dense, ours.sharded.lookup(tables, routed), *batch)
        return dense, ours.sharded.apply_gradients(tables, routed, gradients)

    features = click_features(max_ids_per_partition=12)
    names, optimizer = [each.name for each in features], Adagrad(lambda step: 1 / (2 + step))
    ours, reference = (
        JaxEngine(features, optimizer, 8),
        ShardedEmbedding(click_features(), optimizer),
    )
    shapes = {"bottom": (DIM,), "hidden": (25, 8), "top": (8,)}
    expected = {name: rng.standard_normal(shape, np.float32) / 3 for name, shape in shapes.items()}
    dense = jax.device_put(expected, jax.NamedSharding(ours.sharded.mesh, jax.P()))
    step, sizes = jax.jit(step, donate_argnums=(0, 1)), set()
    for x, y in Loader(clicks(630), 32, pad_last=True, transforms=[Preprocess(ours.sharded)]):
        batch = x["price"], y, x["__mask__"]
        dense, ours.state = step(dense, ours.state, x["routed"], *batch)
        expected, gradients = descend(expected, reference.lookup(x), *batch)
        reference.apply_gradients(x, gradients)
        sizes.add(len(x["history__values"]))
    assert (ours.step, step._cache_size()) == (20, 1)
    assert len(sizes) > 10
    assert_close(state(ours, TABLES), state(reference, TABLES))
    assert_close(dense, expected)


def test_dropped_ids_are_counted_without_another_compile(jax):
    ours = JaxEngine(one_feature(max_ids_per_partition=1), SGD(1), 2, allow_id_dropping=True)
    step = squared_norm_step(jax, ours.sharded)
    for ids, dropped in [([[0], [1]], 0), ([[2, 4, 6], []], 2)]:
        routed = ours.preprocess({"ids": ids})
        assert routed.dropped == {"table": dropped}
        ours.state = step(ours.state, routed)
    assert step._cache_size() == 1
    assert_close(ours.weights("table"), VIDEO * (np.arange(8) > 2)[:, None])


@pytest.fixture(scope="module")
def large(jax):
    table = TableConfig("t", LARGE, 16, initializer=1, max_ids_per_partition=16)
    ours = JaxEngine([FeatureConfig("ids", table)], Adam(), 8)
    ids = np.random.default_rng(0).integers(0, LARGE, (32, 4))
    return ours, squared_norm_step(jax, ours.sharded), ours.preprocess({"ids": ids})


def test_each_device_holds_an_eighth_of_the_bytes(jax, sharding):
    tables = [TableConfig(f"t{rows}", rows, 8, sharding=sharding) for rows in (3, 1001, 5003)]
    ours = JaxEngine([FeatureConfig(table.name, table) for table in tables], Adagrad(), 8)
    held = dict.fromkeys(jax.devices("cpu"), 0)
    for array in jax.tree.leaves(ours.state):
        for shard in array.addressable_shards:
            held[shard.device] += shard.data.nbytes
    assert list(held.values()) == pytest.approx([6007 * 8 * 4 * 2 / 8] * 8, rel=0.01)


def test_a_step_writes_to_the_buffers_that_it_is_given(jax, large):
    def addresses():
        arrays = jax.tree.leaves(ours.state.tables)
        return [s.data.unsafe_buffer_pointer() for a in arrays for s in a.addressable_shards]

    ours, step, routed = large
    operator = EmbeddingOperator(ours.sharded.table("t", lambda: ours.state))
    for _ in range(2):
        (["id"] >> operator).transform(Batch({"id": [5]}))  # Reading must not pin the buffers.
        old, before = ours.state, addresses()
        ours.state = step(old, routed)
        assert all(array.is_deleted() for array in jax.tree.leaves(old))
        assert addresses() == before


def test_a_compiled_step_holds_nothing_the_size_of_a_shard(large):
    ours, step, routed = large
    compiled, shard = as_users_compile(step.lower(ours.state, routed)), math.ceil(LARGE / 8) * 16
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * shard / 10
    text = compiled.as_text()
    assert set(re.findall(r" (all-[a-z-]+|reduce-scatter)\(", text)) == {"all-to-all"}
    results = re.findall(r"= f32\[([\d,]+)\]\S* ([\w-]+)\(", text)
    large_results = {
        kind for shape, kind in results if np.prod(np.int64(shape.split(","))) >= shard
    }
    assert large_results - {"fusion", "bitcast"} == {"parameter", "scatter"}


def test_a_step_lowers_for_tpu(jax, large):
    ours, step, routed = large
    exported = jax.export.export(step, platforms=["tpu"])(ours.state, routed)
    assert (exported.platforms, exported.nr_devices) == (("tpu",), 8)
    assert "stablehlo.all_to_all" in exported.mlir_module()


@pytest.mark.parametrize("shape", [(2, 2), (3,)])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_any_mesh_will_do(jax, shape, kind, tmp_path):
    devices = np.array(jax.devices("cpu")[::-1][: math.prod(shape)]).reshape(shape)
    kinds = (getattr(jax.sharding.AxisType, kind),) * len(shape)
    mesh = jax.sharding.Mesh(devices, ("x", "y")[: len(shape)], axis_types=kinds)
    ours, reference = (
        JaxEngine(tpu_features(), SGD(0.1), mesh),
        ShardedEmbedding(tpu_features(), SGD(0.1)),
    )
    ours.state = squared_norm_step(jax, ours.sharded)(ours.state, ours.preprocess(IDS))
    reference.apply_gradients(IDS, reference.lookup(IDS))
    assert_close(state(ours), state(reference))


def test_two_processes_train_as_one_does_on_the_global_batch(jax, tmp_path):
    reference, restored = (ShardedEmbedding(tpu_features(), Adagrad(0.1)) for _ in range(2))
    reference.save(tmp_path)
    run("-m", "tests.sharded.jax_process", free_port(), tmp_path, size=2)
    for _ in range(2):
        activations, scale = reference.lookup(IDS), 1 + np.arange(4)[:, None]
        reference.apply_gradients(IDS, {name: scale * each for name, each in activations.items()})
    restored.load(tmp_path)
    assert_close(state(restored), state(reference))


def test_adams_correction_keeps_its_digits_with_a_traced_step():
    optimizer = Adam(1, beta_2=0.999_999_99, epsilon=1e-12)
    ours = JaxEngine(one_feature(), optimizer, 1)
    ours.apply_gradients({"ids": [2]}, {"ids": np.ones((1, 4))})
    assert_close(ours.weights("table")[2], VIDEO[2] - 1)


def test_64_bit_mode_keeps_the_state_in_32_bits(jax):
    with jax.enable_x64():
        ours = JaxEngine(tpu_features(), Adam(lambda step: np.float64(0.1) / (step + 1)), 2)
        assert train(ours, IDS) == pytest.approx(335)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(ours.state)} == {"int32", "float32"}


def test_an_operator_follows_training_or_says_that_its_state_is_gone(jax):
    ours = JaxEngine(one_feature(), SGD(0.5), 3)
    step, dataset = squared_norm_step(jax, ours.sharded), Dataset(pa.table({"ids": [5] * 3}))
    stale = EmbeddingOperator(ours.sharded.table("table", ours.state), "ids")
    operator = EmbeddingOperator(ours.sharded.table("table", lambda: ours.state), "ids")
    for count, (batch, _) in enumerate(LoaderBase(dataset, 1, transforms=[operator])):
        assert_close(batch["embeddings"].values, VIDEO[[5]] / 2**count)
        ours.state = step(ours.state, ours.preprocess(batch))
    with pytest.raises(ValueError, match="donated"):
        LoaderBase(dataset, 1, transforms=[stale]).peek()


def test_misuse_is_refused(jax):
    from merlin.loader.sharded.jax import ShardedEmbedding

    ours, other = JaxEngine(one_feature(), SGD(), 2), JaxEngine(one_feature(), SGD(), 3)
    with pytest.raises(TypeError, match="routed on the host"):
        jax.jit(ours.sharded.lookup)(ours.state, {"ids": np.array([1])})
    with pytest.raises(ValueError, match=r"'table' needs the arrays.*save and load"):
        ours.sharded.lookup(other.state, {"ids": [1]})
    with pytest.raises(ValueError, match="'ids' needs a gradient"):
        ours.apply_gradients({"ids": [1]}, {"ids": np.ones((2, 4))})
    with pytest.raises(TypeError, match="mesh must be"):
        ShardedEmbedding(one_feature(), SGD(), 4)
    with pytest.raises(ValueError, match=r"'t' would have 2\*\*31 rows"):
        ShardedEmbedding([FeatureConfig("ids", TableConfig("t", 2**32, 1))], None, cpu_mesh(2))


def test_ftrl_with_a_warm_up_from_zero_is_refused(jax):
    with pytest.raises(ValueError, match="FTRL's learning_rate"):
        JaxEngine(one_feature(), FTRL(lambda step: 0.1 * step), 2)


def test_a_state_on_the_host_can_be_read_and_saved(jax, tmp_path):
    from merlin.loader.sharded.jax import ShardedEmbedding as JaxEmbedding

    sharded = JaxEmbedding(one_feature(), SGD(), cpu_mesh(4))
    on_host = jax.device_get(sharded.init())
    sharded.save(tmp_path, on_host)
    assert_close(sharded.weights("table", on_host), VIDEO)
    assert_close(sharded.weights("table", sharded.load(tmp_path)), VIDEO)


def test_a_jitted_step_trains_on_wide_raw_ids_and_counts_what_it_skips(jax):
    from merlin.loader.jax import Loader

    ids = [2**62, -(2**40), 5]
    ours = JaxEngine(with_ids(ids, initializer=VIDEO[:4]), SGD(0.5), 2)

    def step(state, routed, scale):
        gradient = ours.sharded.lookup(state, routed)["ids"] * scale[:, None]
        return ours.sharded.apply_gradients(state, routed, {"ids": gradient})

    step, rows = jax.jit(step, donate_argnums=0), {"ids": ids, "scale": [np.inf, 1, np.nan]}
    with warnings.catch_warnings(record=True, action="always") as caught:
        for x, _ in Loader(rows, 1, transforms=[Preprocess(ours.sharded)]):
            ours.state = step(ours.state, x["routed"], x["scale"])
        assert (ours.skipped_steps, ours.step, step._cache_size()) == (2, 1, 1)
    assert [each.category for each in caught].count(SkippedStepWarning) == 1
    assert (x["ids"].dtype, len(jax.tree.leaves(ours.state))) == (np.int64, 2)
    assert_close(ours.weights("table"), VIDEO[:4] / [[1], [2], [1], [1]])
