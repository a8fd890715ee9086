"""The Keras layer and the JAX loader on Keras' JAX backend. `test_keras_on_jax.py` runs these."""

import math
import os
import re
from pathlib import Path

import jax
import keras
import numpy as np
import pytest

from merlin.loader import Dataset
from merlin.loader.errors import PerformanceWarning, SkippedStepWarning
from merlin.loader.jax import Loader
from merlin.loader.ops import Preprocess
from merlin.loader.sharded import SGD, Adagrad, Adam, FeatureConfig, ShardedEmbedding, TableConfig
from merlin.loader.sharded.keras import DistributedEmbedding
from tests.sharded.adapters import to_numpy
from tests.sharded.cases import VIDEO, assert_close, one_feature, state, with_ids
from tests.sharded.click_model import TABLES, click_features
from tests.sharded.graph_cases import mixed
from tests.sharded.test_daily import RATE, START, DenseById
from tests.xla import as_users_compile


class Model(keras.Model):
    """Gives `function(layer, inputs)`, and takes the mean of that for its loss."""

    def __init__(self, layer, function, optimizer="adam", **options):
        super().__init__()
        self.layer, self.function = layer, function
        self.compile(optimizer, lambda _, result: result, **options)

    def call(self, inputs):
        return self.function(self.layer, inputs)


def squares(activations):
    return sum((each**2).reshape(len(each), -1).sum(axis=1) for each in activations.values())


def table_state(layer, tables=("table",)):
    arrays = {n: {"weights": layer.table_weights(n), **layer.table_slots(n)} for n in tables}
    return {"step": layer.step, **arrays}


def step_of(reference, inputs, weights=None, **options):
    routed = reference.preprocess(inputs, weights, **options)
    activations = reference.lookup(routed)
    reference.apply_gradients(routed, {n: 2 * a / len(a) for n, a in activations.items()})
    return activations


def test_three_days_of_fit_equal_a_reference_keyed_by_id(tmp_path):
    rng, reference = np.random.default_rng(0), DenseById(rowwise=True)
    world = rng.integers(-(2**62), 2**62, 40).tolist()
    for day, (size, shards) in enumerate([(20, 2), (31, 1), (17, 3)]):
        ids = [world[i] for i in rng.permutation(40)[:size]]
        features = with_ids(ids, max_ids_per_partition=12)
        layer = DistributedEmbedding(features, Adagrad(RATE, START, rowwise=True), shards)
        if day:
            layer.load_tables(tmp_path, strict=False)
            assert layer.last_load["table"][0] == len(set(ids) & set(reference.rows))
        bags = [[world[i] for i in rng.integers(0, 40, n)] for n in rng.integers(0, 3, 24)]
        dataset = Dataset({"ids": bags, "y": np.zeros(24), "note": ["a"] * 24}, targets="y")
        model = Model(layer, lambda layer, x: squares(layer(x["routed"])))
        model.fit(Loader(dataset, 8, transforms=[Preprocess(layer)]), verbose=0)
        reference.begin_day(ids)
        for start in range(0, 24, 8):
            reference.train(bags[start : start + 8])
        assert_close(table_state(layer), {"step": 3 * day + 3, "table": reference.arrays()})
        assert len(layer.weights[0].value.sharding.device_set) == [2, 8, 3][day]
        layer.save_tables(tmp_path)


def test_a_compiled_step_routes_plain_ids_as_the_host_does():
    features, inputs, weights = mixed()
    layer, reference = (
        make(features, Adam(0.1), 3) for make in (DistributedEmbedding, ShardedEmbedding)
    )
    eager = to_numpy(layer(inputs, weights=weights))
    model = Model(layer, lambda layer, x: squares(layer(x, weights=weights)))
    model.train_on_batch(inputs, np.zeros(6))
    assert_close(eager, step_of(reference, inputs, weights))
    tables = ["rows", "raw", "known", "few"]
    assert_close(table_state(layer, tables), state(reference, tables))


@pytest.mark.parametrize("ahead", [False, True], ids=["plain", "preprocessed"])
def test_a_step_makes_nothing_the_size_of_a_shard(ahead):
    table = TableConfig("t", 80_021, 16, initializer=1)
    layer = DistributedEmbedding([FeatureConfig("ids", table)], Adam())
    x = {"ids": np.random.default_rng(0).integers(0, 80_021, (32, 4))}
    batch = layer.preprocess(x) if ahead else x, np.zeros(32)
    model = Model(layer, lambda layer, x: squares(layer(x)))
    model.optimizer.build(model.trainable_variables)
    model.built = True
    groups = model.trainable_variables, [], model.optimizer.variables, model.metrics_variables
    values = tuple([each.value for each in group] for group in groups)
    compiled = as_users_compile(jax.jit(model.train_step, donate_argnums=0).lower(values, batch))
    shard = math.ceil(80_021 / 8) * 16
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * shard / 4
    results = re.findall(r"= f32\[([\d,]+)\]\S* ([\w-]+)\(", compiled.as_text())
    large = {kind for shape, kind in results if np.prod(np.int64(shape.split(","))) >= shard}
    assert large - {"fusion", "bitcast"} == {"parameter", "scatter"}
    assert all(each.shape == () for each in model.optimizer.variables)


def test_towers_make_one_update_under_a_distribution_and_unused_tables_stay():
    shared, other = TableConfig("shared", 9, 2), TableConfig("other", 5, 2)
    features = list(map(FeatureConfig, "abc", [shared, shared, other]))
    x = {"a": np.arange(8) % 4, "b": np.arange(8) % 3 + 2, "c": np.arange(8) % 5}

    def towers(layer, x):
        layer(x["routed"], features=["c"])  # The loss does not reach this call.
        return sum(squares(layer(x["routed"], features=[name])) for name in "ab")

    with keras.distribution.DataParallel().scope():
        layer = DistributedEmbedding(features, Adam(0.1))
        model = Model(layer, towers)
        model.spare = DistributedEmbedding(one_feature(), SGD())
        dataset = Dataset(x | {"y": np.zeros(8)}, targets="y")
        model.fit(Loader(dataset, 8, transforms=[Preprocess(layer)]), verbose=0)
    reference = ShardedEmbedding(features, Adam(0.1))
    step_of(reference, x, features=["a", "b"])
    assert_close(table_state(layer, ["shared", "other"]), state(reference, ["shared", "other"]))
    assert_close(table_state(model.spare), {"step": 0, "table": {"weights": VIDEO}}, 0)


def test_fit_skips_a_step_whose_gradient_is_not_finite():
    layer = DistributedEmbedding(one_feature(), SGD(0.25), 2)
    model = Model(layer, lambda layer, x: squares(layer(x)) * x["scale"], steps_per_execution=2)
    rows = {"ids": [0, 1, 2, 3], "scale": [np.inf, 1, np.nan, 0], "y": np.zeros(4)}
    with pytest.warns(SkippedStepWarning):
        model.fit(Loader(Dataset(rows, targets="y"), 1), verbose=0)
    assert (layer.step, layer.skipped_steps) == (2, 2)
    assert_close(layer.table_weights("table"), VIDEO / (1 + (np.arange(8) == 1))[:, None])


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda: keras.optimizers.SGD(gradient_accumulation_steps=2), "gradient_accumulation"),
        (lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), "scaled loss"),
    ],
)
def test_optimizers_that_would_spoil_the_tables_are_refused(optimizer, message):
    layer = DistributedEmbedding(one_feature(), SGD(), 2)
    with pytest.raises(ValueError, match=message):
        Model(layer, lambda layer, x: squares(layer(x)), optimizer()).train_on_batch(
            {"ids": np.arange(2)}, np.zeros(2)
        )
    assert_close(layer.table_weights("table"), VIDEO, 0)


def test_bad_plain_ids_are_refused():
    with pytest.raises(TypeError, match=r"do not fit JAX's int32.*Preprocess"):
        DistributedEmbedding(with_ids([2**40]))({"ids": np.array([2**40])})
    call = jax.jit(DistributedEmbedding(one_feature()))
    with pytest.raises(Exception, match=r"'ids' of table.*\[8\] are out of range"):
        jax.block_until_ready(call({"ids": np.array([8])}))


def test_a_wide_id_is_not_cut_to_a_known_one_in_silence():
    layer, wide = DistributedEmbedding(with_ids([5, 7]), shards=2), np.array([2**32 + 5])
    for inputs in {"ids": wide}, {"ids__values": wide, "ids__offsets": np.arange(2)}:
        with pytest.raises(OverflowError, match=r"'ids.*4294967301.*preprocess"):
            layer(inputs)
    with pytest.raises(OverflowError, match="4294967301"):
        DistributedEmbedding(one_feature(), shards=2)(inputs={"ids": wide})
    found = layer(layer.preprocess({"ids": wide}))["ids"]
    assert_close(np.asarray(found), layer.table_weights("table")[2:], 0)
    model = Model(layer, lambda layer, x: squares(layer(x)))
    with pytest.raises(OverflowError, match="4294967301"):
        model.predict(Loader({"ids": wide}, 1), verbose=0)


@pytest.mark.parametrize("functional", [False, True])
def test_a_model_refuses_wide_ids_however_they_come(functional):
    layer, y = DistributedEmbedding(with_ids([5, 7]), SGD(), 2), np.zeros(1)
    model = Model(layer, lambda layer, x: squares(layer({"ids": x["item"]})))
    if functional:
        item = keras.Input((), dtype="int64", name="item")
        model = keras.Model({"item": item}, layer({"ids": item})["ids"])
        model.compile("sgd", "mse")
    fits, wide = {"item": np.array([5])}, {"item": np.array([2**32 + 5])}

    class Batches(keras.utils.PyDataset):
        num_batches = 1

        def __getitem__(self, index):
            return (fits,)

    assert_close(model.predict(fits, verbose=0), np.asarray(model(fits)))  # Now it is compiled.
    for call in [
        lambda: model(wide),
        lambda: model.predict(x=wide, verbose=0),
        lambda: model.predict(((each,) for each in (fits, wide)), verbose=0),
        lambda: model.train_on_batch(wide, y),
        lambda: model.fit(fits, y, validation_data=(wide, y), verbose=0),
    ]:
        with pytest.raises(OverflowError, match=r"'item'.*4294967301"):
            call()
    with pytest.raises(OverflowError, match="int64 ids"):
        model.predict(Batches(), verbose=0)
    assert layer.step == 0


@pytest.mark.parametrize("eagerly", [False, True])
def test_towers_on_plain_ids_make_one_update_in_which_filler_touches_no_row(eagerly):
    table = TableConfig("table", 4, 1, initializer=1)
    layer = DistributedEmbedding(
        [FeatureConfig(name, table) for name in "ab"], Adam(0.1, weight_decay=1), 2
    )

    def towers(layer, x):
        return sum(squares(layer(x, features=[name])) for name in "ab")

    rows = Dataset({"a": [1], "b": [1], "y": [0.0]}, targets="y")
    model = Model(layer, towers, run_eagerly=eagerly)
    model.fit(Loader(rows, 4, pad_last=True), verbose=0)
    assert layer.step == 1
    assert_close(layer.table_weights("table")[:, 0], [1, 0.8, 1, 1])


@pytest.mark.parametrize("calls", [["ab"], ["a", "b"]])
def test_a_gradient_that_is_not_finite_skips_the_whole_step(calls):
    features = [FeatureConfig(name, TableConfig(name, 2, 1, initializer=1)) for name in "ab"]
    layer = DistributedEmbedding(features, SGD(0.5), 2)

    def towers(layer, x):
        found = {n: a for names in calls for n, a in layer(x, features=iter(names)).items()}
        return found["a"] + found["b"] * np.nan

    with pytest.warns(SkippedStepWarning):
        Model(layer, towers).fit(dict.fromkeys("ab", np.arange(1)), np.zeros(1), verbose=0)
    assert (layer.step, layer.skipped_steps) == (0, 1)
    assert [layer.table_weights(name)[0, 0] for name in "ab"] == [1, 1]


def test_a_functional_model_is_saved_and_exported(tmp_path):
    folder, rng = Path(os.environ.get("SAVED_ON_JAX", tmp_path)), np.random.default_rng(0)
    x = {
        name: rng.integers(-1, 3, (5, 2), np.int32)
        for name in ("item", "history", "user", "country")
    }
    inputs = {name: keras.Input((2,), dtype="int32", name=name) for name in x}
    layer = DistributedEmbedding(click_features(), Adagrad(0.5), name="tables")
    hidden = keras.layers.Concatenate()(list(layer(inputs).values()))
    model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
    model.compile("adam", "mse")
    model.fit(x, np.ones(5), verbose=0)
    model.save(folder / "model.keras")
    restored = keras.saving.load_model(folder / "model.keras").get_layer("tables")
    assert_close(table_state(restored, TABLES), table_state(layer, TABLES), 0)
    assert restored.step == 1
    layer.save_tables(folder / "tables")
    model.export(folder / "exported", verbose=False)
    np.savez(folder / "request.npz", result=model.predict(x, verbose=0), **x)


def test_the_loader_gives_each_call_its_rows():
    inputs = {"id": keras.Input((), name="id")}
    model = keras.Model(inputs, keras.layers.Identity()(inputs["id"]))
    model.compile("sgd", lambda _, ids: ids)
    dataset = Dataset({"id": np.arange(10.0), "y": np.arange(10) % 2}, targets="y")
    loader = Loader(dataset, 4, shuffle=True, pad_last=True)
    assert model.predict(loader, verbose=0).tolist() == list(range(10))
    assert model.evaluate(loader, verbose=0) == pytest.approx(4.5)
    assert (loader.epoch, type(loader), loader.__class__) == (0, Loader, Loader)
    model.fit(loader, epochs=2, steps_per_epoch=2, verbose=0)
    assert loader.state_dict()["stages"] == [[1, 4, 1]]
    history = model.fit(Loader(dataset, 5), class_weight={0: 0, 1: 2}, verbose=0).history
    assert history["loss"] == pytest.approx([5])
    lists = Loader({"id": [1.0], "seen": [[2]]}, 1).map(lambda x, _: (x,))
    with pytest.warns(PerformanceWarning, match="'seen'"):
        model.predict(lists, verbose=0)


def test_fit_names_the_remedy_if_keras_moves_its_adapters(monkeypatch):
    loader = Loader(Dataset({"x": np.zeros((4, 1)), "y": np.zeros(4)}, targets="y"), 2)
    assert str(loader) == repr(loader)
    monkeypatch.setattr("merlin.loader.frameworks.jax.keras._ADAPTERS", "keras.src.moved")
    model = Model(keras.layers.Dense(1), lambda layer, x: layer(x["x"]))
    with pytest.raises(ValueError, match=r"adapters have moved.*a generator"):
        model.fit(loader, verbose=0)
    model.fit((step for step in loader), shuffle=False, verbose=0)
    assert model.optimizer.iterations == 2
