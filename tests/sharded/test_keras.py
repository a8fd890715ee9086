"""What is particular to the Keras layer."""

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase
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
from tests.sharded.adapters import KerasEngine, to_numpy
from tests.sharded.cases import (
    ACTIVATIONS,
    IDS,
    VIDEO,
    assert_close,
    one_feature,
    padded,
    state,
    tpu_features,
)
from tests.sharded.click_model import DIM, TABLES, click_features, clicks

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def click_model(keras):
    """A subclassed model, which takes plain or routed ids."""

    class ClickModel(keras.Model):
        def __init__(self, embedding, **options):
            super().__init__(**options)
            self.embedding, self.top = embedding, keras.layers.Dense(1, kernel_initializer="ones")

        def call(self, inputs):
            activations = self.embedding(inputs.get("routed", inputs))
            return self.top(keras.ops.concatenate(list(activations.values()), axis=1))

        def get_config(self):
            return {"embedding": keras.saving.serialize_keras_object(self.embedding)}

        @classmethod
        def from_config(cls, config):
            return cls(keras.saving.deserialize_keras_object(config["embedding"]))

    return ClickModel


def loader(dataset, batch_size, **options):
    from merlin.loader.tensorflow import Loader

    return Loader(dataset, batch_size, shuffle=False, **options)


def table_state(layer, tables):
    arrays = {
        name: {"weights": layer.table_weights(name), **layer.table_slots(name)} for name in tables
    }
    return {"step": layer.step, **arrays}


@pytest.mark.parametrize("ahead", [False, True], ids=["plain", "preprocessed"])
def test_fit_trains_as_the_numpy_engine_and_the_model_reloads(keras, click_model, ahead, tmp_path):
    layer = KerasEngine(click_features(), Adagrad(0.5), 2).layer
    model, dataset = click_model(layer), clicks(315)
    model.compile(keras.optimizers.SGD(0.05), "mse")
    batches = loader(dataset, 32, transforms=[Preprocess(layer)] if ahead else None)
    model.fit(
        batches, epochs=2, validation_data=loader(clicks(32), 32) if not ahead else None, verbose=0
    )

    reference = ShardedEmbedding(click_features(), Adagrad(0.5))
    kernel, bias = np.ones((4 * DIM, 1)), np.zeros(1)
    for x, y in [*LoaderBase(dataset, 32, shuffle=False)] * 2:
        activations = reference.lookup(x)
        hidden = np.concatenate(list(activations.values()), axis=1)
        slope = 2 * (hidden @ kernel + bias - y[:, None]) / len(y)
        gradients = np.split(slope @ kernel.T, 4, axis=1)
        reference.apply_gradients(x, dict(zip(activations, gradients, strict=True)))
        kernel, bias = kernel - 0.05 * hidden.T @ slope, bias - 0.05 * slope.sum(axis=0)
    assert layer.step == 20
    assert_close(table_state(layer, TABLES), state(reference, TABLES), 1e-4)
    assert_close(model.top.kernel.numpy(), kernel, 1e-4)

    model.save(tmp_path / "model.keras")
    restored = keras.saving.load_model(tmp_path / "model.keras", {"ClickModel": click_model})
    assert_close(table_state(restored.embedding, TABLES), table_state(layer, TABLES), 0)
    x, _ = batches.peek()
    assert_close(restored(x).numpy(), model(x).numpy(), 0)


def test_a_functional_model_reloads_and_goes_on_training(keras, tmp_path):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    layer = KerasEngine(one_feature(length=None, combiner="mean"), Adam(schedule), 3).layer
    inputs = {
        "ids": keras.Input((2,), dtype="int64", name="ids"),
        "time": keras.Input((2,), name="time"),
    }
    model = keras.Model(inputs, layer(inputs, weights={"ids": "time"})["ids"])
    model.compile("adam", "mse")
    x = {"ids": np.array([[0, 1], [5, -1]]), "time": np.array([[1.0, 3.0], [2.0, 9.0]])}
    expected = [(VIDEO[0] + 3 * VIDEO[1]) / 4, VIDEO[5]]
    assert_close(model.predict(x, verbose=0), expected)
    model.train_on_batch(x, np.zeros((2, 4)))
    model.save(tmp_path / "model.keras")

    restored = keras.saving.load_model(tmp_path / "model.keras")
    restored.train_on_batch(x, np.zeros((2, 4)))
    moved = VIDEO - restored.get_layer(layer.name).table_weights("table")
    assert_close(moved[:, 0], 0.15 * np.isin(np.arange(8), [0, 1, 5]), 1e-3)


@pytest.mark.parametrize("form", ["ragged", "sparse", "dense", "flat"])
def test_a_graph_routes_every_kind_of_tensor(tf, form):
    inputs = {name: tf.ragged.constant(lists) for name, lists in IDS.items()}
    if form == "flat":
        inputs = {f"{name}__values": each.values for name, each in inputs.items()} | {
            f"{name}__offsets": each.row_splits for name, each in inputs.items()
        }
    elif form != "ragged":
        inputs = {
            name: each.to_sparse() if form == "sparse" else each.to_tensor(-1)
            for name, each in inputs.items()
        }
    call = tf.function(
        KerasEngine(tpu_features(lengths=(None, None, 2)), None, 2).layer, autograph=False
    )
    expected = ACTIVATIONS | {"friends": [[[6, 7], [0, 0]], [[0, 1], [2, 3]]] * 2}
    assert_close(to_numpy(call(inputs)), expected)
    traced = call.get_concrete_function(inputs).structured_outputs
    assert [each.shape[1:] for each in traced.values()] == [(4,), (4,), (2, 2)]


def test_a_training_graph_touches_shards_only_by_gather_and_scatter(tf, keras):
    layer = KerasEngine([FeatureConfig("ids", TableConfig("t", 3 * 997, 4))], Adam(), 3).layer
    model = keras.Model(
        ids := {"ids": keras.Input((), dtype="int64", name="ids")}, layer(ids)["ids"]
    )
    model.compile("adam", "mse")
    step = tf.function(model.train_step, autograph=False)
    graph = step.get_concrete_function(({"ids": np.arange(5)}, tf.zeros((5, 4)))).graph
    shards = {
        variable.value.handle.ref() for variable in layer.weights if variable.shape == (997, 4)
    }
    handles = [inner for outer, inner in graph.captures if outer.ref() in shards]
    assert len(handles) == 3 * 3
    users = {op.type for handle in handles for op in handle.consumers()}
    assert users == {"ResourceGather", "ResourceScatterUpdate"}
    assert all(variable.shape == () for variable in model.optimizer.variables)


@pytest.mark.parametrize(("trainable", "training"), [(True, False), (False, True)])
def test_tables_change_only_in_training(tf, trainable, training):
    layer, scale = KerasEngine(one_feature(), SGD(), 2).layer, tf.Variable(1.0)
    layer.trainable = trainable
    with tf.GradientTape() as tape:
        loss = scale * layer({"ids": np.array([1])}, training=training)["ids"]
    assert tape.gradient(loss, [scale, *layer.trainable_weights])[0] == VIDEO[1].sum()
    assert_close(table_state(layer, ["table"]), {"step": 0, "table": {"weights": VIDEO}}, 0)


def test_a_model_may_leave_a_feature_unused_and_compute_in_bfloat16(tf):
    layer = KerasEngine(tpu_features(), SGD(1), 2, dtype="mixed_bfloat16").layer

    @tf.function(autograph=False)
    def step(inputs):
        with tf.GradientTape() as tape:
            watched = layer(inputs, training=True)["watched"]
        tape.gradient(watched, layer.trainable_weights)
        return watched

    assert step({name: padded(lists) for name, lists in IDS.items()}).dtype == tf.bfloat16
    assert_close(layer.table_weights("video"), VIDEO - 3 * (np.arange(8) < 2)[:, None])


def test_an_operator_reads_the_current_weights():
    ours = KerasEngine(one_feature(), SGD(1), 3)
    operator = EmbeddingOperator(ours.layer.table("table"), "ids")
    batches = loader(Dataset(pa.table({"ids": [5] * 4})), 1, transforms=[operator])
    for step, (x, _) in enumerate(batches):
        assert_close(x["embeddings"].numpy(), VIDEO[[5]] - step)
        ours.apply_gradients(x, {"ids": np.ones((1, 4))})


def test_weights_of_another_layout_are_refused(keras, tmp_path):
    def model(sharding):
        ids = {"ids": keras.Input((), dtype="int64", name="ids")}
        return keras.Model(ids, KerasEngine(one_feature(sharding=sharding), None, 2).layer(ids))

    model("mod").save_weights(tmp_path / "mod.weights.h5")
    with pytest.raises(ValueError, match="saved with other tables"):
        model("div").load_weights(tmp_path / "mod.weights.h5")


def test_bad_ids_in_a_graph_name_the_feature(tf):
    call = tf.function(KerasEngine(one_feature(), None, 2).layer, autograph=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"'ids'.*\[8\] are out of range"):
        call({"ids": np.array([8])})


def test_a_scaled_loss_is_refused():
    ours = KerasEngine(one_feature(), SGD(), 2, dtype="mixed_float16")
    assert_close(ours.lookup({"ids": [1]})["ids"], VIDEO[[1]])
    with pytest.raises(ValueError, match="mixed_float16"):
        ours.apply_gradients({"ids": [1]}, {"ids": np.ones((1, 4))})


@pytest.mark.parametrize("loop", ["fit", "eager fit", "eager tape"])
@pytest.mark.parametrize(
    "setting", ["LossScale", "loss_scale_factor", "gradient_accumulation_steps"]
)
def test_optimizers_that_would_spoil_the_tables_are_refused(tf, keras, loop, setting):
    layer, x = KerasEngine(one_feature(), SGD(), 2).layer, {"ids": np.arange(2)}
    ids = {"ids": keras.Input((), dtype="int64", name="ids")}
    model = keras.Model(ids, layer(ids)["ids"])
    if setting == "LossScale":
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    else:
        optimizer = keras.optimizers.SGD(**{setting: 2})

    def train():
        if loop != "eager tape":
            model.compile(optimizer, "mse", run_eagerly=loop == "eager fit")
            return model.fit(x, np.zeros((2, 4)), verbose=0)
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(model(x))
        return tape.gradient(loss, model.trainable_weights)

    with pytest.raises(ValueError, match=setting):
        train()
    assert_close(layer.table_weights("table"), VIDEO, 0)


@pytest.mark.parametrize("loop", ["fit", "eager fit", "a function under a tape"])
def test_towers_make_one_update_in_which_filler_touches_no_row(tf, keras, loop):
    table = TableConfig("table", 4, 1, initializer=1)
    features = [FeatureConfig(name, table) for name in "ab"]
    layer = KerasEngine(features, Adam(0.1, weight_decay=1), 2).layer
    ids = {name: keras.Input((), dtype="int64", name=name) for name in "ab"}
    model = keras.Model(ids, sum(layer(ids, features=[name])[name] for name in "ab"))
    model.compile("sgd", "mse", run_eagerly=loop == "eager fit")
    rows, call = Dataset({"a": [1], "b": [1], "y": [0.0]}, targets="y"), tf.function(model)
    for _ in range(2):
        if "fit" in loop:
            model.fit(loader(rows, 4, pad_last=True), verbose=0)
            continue
        with tf.GradientTape() as tape:
            loss = call(dict.fromkeys("ab", np.array([1, 0])))[0] ** 2
        tape.gradient(loss, model.trainable_weights)
    reference = ShardedEmbedding(features, Adam(0.1, weight_decay=1))
    for _ in range(2):
        slope = 2 * sum(reference.lookup({"a": [1], "b": [1]}).values())
        reference.apply_gradients({"a": [1], "b": [1]}, {"a": slope, "b": slope})
    assert layer.step == 2
    assert_close(layer.table_weights("table"), reference.weights("table"))


def test_ftrl_with_a_warm_up_from_zero_is_refused(tf):
    ours = KerasEngine(one_feature(), FTRL(lambda step: 0.1 * step), 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="FTRL's learning_rate"):
        ours.apply_gradients({"ids": [1]}, {"ids": np.ones((1, 4))})
    assert_close(ours.weights("table"), VIDEO)


def test_weights_of_tables_in_another_order_are_refused(keras, tmp_path):
    def model(*names):
        features = [FeatureConfig(name, TableConfig(name, 8, 2)) for name in names]
        ids = {name: keras.Input((), dtype="int64", name=name) for name in names}
        return keras.Model(ids, KerasEngine(features, None, 2).layer(ids))

    model("user", "item").save_weights(tmp_path / "a.weights.h5")
    model("user", "item").load_weights(tmp_path / "a.weights.h5")
    with pytest.raises(ValueError, match="in another order"):
        model("item", "user").load_weights(tmp_path / "a.weights.h5")


def test_a_whole_batch_that_holds_routed_ids_is_refused(tf):
    layer = KerasEngine(one_feature(), None, 2).layer
    with pytest.raises(ValueError, match=r"inputs\['routed'\]"):
        layer({"ids": tf.constant([1]), "routed": layer.preprocess({"ids": [1]})})


def test_an_initializer_that_takes_a_shape_is_refused(keras):
    with pytest.raises(TypeError, match="function of row numbers"):
        TableConfig("video", 8, 2, initializer=keras.initializers.GlorotUniform())
