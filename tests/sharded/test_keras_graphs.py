"""The Keras layer in TensorFlow's graphs, and in the models that are exported from them."""

import json
import subprocess
import sys

import numpy as np
import pytest

from merlin.loader.errors import SkippedStepWarning
from merlin.loader.sharded import SGD, Adam, FeatureConfig, ShardedEmbedding, TableConfig
from tests.sharded.adapters import KerasEngine, to_numpy
from tests.sharded.cases import VIDEO, assert_close, one_feature, state, with_ids
from tests.sharded.graph_cases import flat, mixed

pytestmark = pytest.mark.heavy

SERVE = """
import json, sys
sys.modules.update(dict.fromkeys(["merlin", "keras", "jax", "pandas", "scipy"]))
import tensorflow as tf
folder, request = sys.argv[1], json.loads(sys.argv[2])
serve = tf.saved_model.load(folder).signatures["serving_default"]
specs = serve.structured_input_signature[1]
(result,) = serve(**{k: tf.constant(v, specs[k].dtype) for k, v in request.items()}).values()
print(json.dumps(result.numpy().tolist()))
"""


def in_graph(tf, layer, inputs, **options):
    """One step on half the sum of squares, with no size known to the graph."""

    def step(inputs):
        with tf.GradientTape() as tape:
            activations = layer(inputs, training=True, **options)
            loss = sum(map(tf.nn.l2_loss, activations.values()))
        tape.gradient(loss, layer.trainable_weights)
        return activations

    def loose(value):
        spec = tf.type_spec_from_value(value)
        return (
            tf.TensorSpec([None] * value.ndim, spec.dtype)
            if isinstance(value, np.ndarray)
            else spec
        )

    return to_numpy(
        tf.function(step, [tf.nest.map_structure(loose, inputs)], autograph=False)(inputs)
    )


def test_a_graph_routes_and_trains_as_the_host_does(tf):
    features, inputs, weights = mixed()
    ours, reference = KerasEngine(features, Adam(0.1), 3), ShardedEmbedding(features, Adam(0.1), 3)
    routed = reference.preprocess(inputs, weights)
    assert routed.dropped["few"]
    expected = reference.lookup(routed)
    assert_close(in_graph(tf, ours.layer, inputs, weights=weights), expected)
    reference.apply_gradients(routed, expected)
    tables = ["rows", "raw", "known", "few"]
    assert_close(state(ours, tables), state(reference, tables))


@pytest.mark.parametrize(
    ("ids", "given"),
    [
        (np.uint64([2**64 - 1, 5]), np.int64([-1, 5, -2])),
        (np.uint64([2**64 - 1, 5]), np.uint64([2**64 - 1, 5, 2**63])),
        (np.int64([-2, 5]), np.uint64([2**64 - 2, 5, 2**64 - 1])),
        ([], np.int8([-1, 5])),
    ],
)
def test_a_graph_tells_ids_of_equal_bits_apart(tf, ids, given):
    actual = in_graph(tf, KerasEngine(with_ids(ids), SGD(), 2).layer, {"ids": given})
    assert_close(actual, ShardedEmbedding(with_ids(ids)).lookup({"ids": given}))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"ids": np.array([[1, 8]])}, r"\[8\] are out of range"),
        ({"ids": np.array([[1.0, 2.0]])}, "must be integers"),
        ({"ids": np.array([[1, 2]]), "time": np.array([[1, np.inf]])}, "NaN or infinite"),
        ({"ids": np.array([[1, 2]]), "time": np.ones((2, 1))}, "shape and list lengths"),
        ({"ids": np.array([[1, 2], [3, 4]]), "ids__mask": np.ones((4, 1), bool)}, "ids__mask"),
        (flat("ids", [[1], [2, 3]]) | {"ids__offsets": np.array([0, 1, 2])}, "offsets must rise"),
    ],
)
def test_a_graph_refuses_bad_inputs_before_it_changes_a_row(tf, inputs, message):
    ours = KerasEngine(one_feature(), SGD(), 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"'ids' of table.*{message}"):
        in_graph(tf, ours.layer, inputs, weights={"ids": "time"} if "time" in inputs else None)
    assert_close(state(ours, ["table"]), {"step": 0, "table": {"weights": VIDEO}}, 0)


def test_ragged_slots_keep_the_size_that_their_tensor_knows(tf):
    ids = tf.RaggedTensor.from_uniform_row_length(tf.ragged.constant([[1, 2], [], [3], [0]]), 2)
    call = tf.function(KerasEngine(one_feature(), None, 2).layer, autograph=False)
    assert call.get_concrete_function({"ids": ids}).structured_outputs["ids"].shape[1:] == (2, 4)
    assert_close(call({"ids": ids})["ids"], [[VIDEO[1] + VIDEO[2], [0] * 4], VIDEO[[3, 0]]])


def test_fit_skips_a_step_whose_gradient_is_not_finite(keras):
    layer = KerasEngine(one_feature(), SGD(1), 2).layer
    ids = {"ids": keras.Input((), dtype="int64", name="ids")}
    model = keras.Model(ids, layer(ids)["ids"])
    model.compile("sgd", "mse")
    targets = np.array([[np.inf], [0], [np.nan]]).repeat(4, axis=1)
    with pytest.warns(SkippedStepWarning):
        model.fit({"ids": np.arange(3)}, targets, batch_size=1, shuffle=False, verbose=0)
    assert (layer.step, layer.skipped_steps) == (1, 2)
    assert_close(layer.table_weights("table"), VIDEO / (1 + (np.arange(8) == 1))[:, None])


def test_an_exported_tower_serves_raw_ids_with_tensorflow_alone(keras, tmp_path):
    items = TableConfig("items", dim=2, ids=[2**62 + 1, -7, 2**62])
    cities = TableConfig("cities", dim=2, ids=["Lima", "Tromsø"], unknown_row=False)
    features = list(map(FeatureConfig, ["seen", "city", "item"], [items, cities, items]))
    layer = KerasEngine(features, Adam(0.1), 2).layer
    request = flat("seen", [[2**62, -7], [], [5, -1]]) | {"city": np.array(["Tromsø", "?", "Lima"])}
    types = dict.fromkeys(request, "int64") | {"city": "string"}
    inputs = {name: keras.Input((), dtype=dtype, name=name) for name, dtype in types.items()}
    vectors = layer(inputs, features=["seen", "city"])
    model = keras.Model(inputs, keras.layers.Concatenate()(list(vectors.values())))
    model.compile("adam", "mse")
    model.train_on_batch(request | {"city": request["city"].astype(object)}, np.ones((3, 4)))
    model.save(tmp_path / "tower.keras")
    keras.saving.load_model(tmp_path / "tower.keras").export(tmp_path / "tower", verbose=False)

    assert b"PyFunc" not in (tmp_path / "tower" / "saved_model.pb").read_bytes()
    text = json.dumps({name: each.tolist() for name, each in request.items()})
    command = [sys.executable, "-c", SERVE, tmp_path / "tower", text]
    served = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    seen, city = layer.table_weights("items"), layer.table_weights("cities")
    expected = [[*(seen[2] + seen[1]) / 2, *city[1]], [0] * 4, [*seen[3], *city[0]]]
    assert_close(served, expected)


def test_keras_files_check_the_ids(keras, tmp_path):
    def model(features):
        ids = {"ids": keras.Input((), dtype="int64", name="ids")}
        return keras.Model(ids, KerasEngine(features, None, 2).layer(ids))

    model(with_ids([5, 6, 7])).save_weights(path := tmp_path / "ids.weights.h5")
    model(with_ids(np.uint8([5, 6, 7]))).load_weights(path)
    for features in with_ids([5, 7, 6]), one_feature(VIDEO[:4]):
        with pytest.raises(ValueError, match=r"other ids.*load_tables"):
            model(features).load_weights(path)
