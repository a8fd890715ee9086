"""Keras' `fit`, `evaluate` and `predict`, given the loader as it is."""

import importlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from merlin.loader import Dataset, LoaderBase
from merlin.loader.ops import EmbeddingOperator
from tests.loaders.data import ROWS, ids, table
from tests.processes import run

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("error:Your input ran out")]
ALL = list(range(ROWS))


@pytest.fixture
def keras(tf_loader):
    return pytest.importorskip("keras")


@pytest.fixture
def model(keras):
    from tests.loaders.keras_models import Recorder

    return Recorder()


def orders(dataset, epochs, **options):
    loader = LoaderBase(dataset, 4, shuffle=True, **options)
    return [ids(loader) for _ in range(epochs)]


def test_a_budget_of_tokens_trains_and_predicts_on_every_row(model, tf_loader, data):
    budget = {"max_tokens": {"history": 5}}
    loader = tf_loader(data, 4, shuffle=True, **budget)
    model.fit(loader, epochs=2)
    assert model.log.rows["train"] == orders(data, 2, **budget)
    assert len(model.predict(tf_loader(data, 4, **budget))) == ROWS
    with pytest.raises(Exception, match="shuffle=False"):  # tf.data wraps it.
        model.predict(loader)


def test_fit_shows_the_loaders_own_epochs(model, tf_loader, data):
    loader = tf_loader(data, 4, shuffle=True)
    model.fit(loader, epochs=3, validation_data=tf_loader(data, 5))
    assert model.log.rows == {"train": orders(data, 3), "test": [ALL] * 3}
    assert (loader.epoch, loader.stats()["rows"]) == (3, 3 * ROWS)


def test_one_loader_can_train_and_validate(model, tf_loader, dense):
    loader = tf_loader(dense, 4, shuffle=True)
    model.fit(loader, epochs=2, validation_data=loader)
    assert [sorted(rows) for epochs in model.log.rows.values() for rows in epochs] == [ALL] * 4


@pytest.mark.parametrize("shuffle", [False, True])
def test_validating_on_the_training_loader_costs_training_no_row(model, tf_loader, dense, shuffle):
    loader = tf_loader(dense, 4, shuffle=shuffle)
    model.fit(loader, epochs=3, steps_per_epoch=2, validation_data=loader)
    trained = [row for rows in model.log.rows["train"] for row in rows]
    assert trained == ids(LoaderBase(dense, 4, shuffle=shuffle))
    assert [sorted(rows) for rows in model.log.rows["test"]] == [ALL] * 3


def test_a_keras_that_is_laid_out_otherwise_is_refused(model, tf_loader, dense, monkeypatch):
    from keras.src.backend.tensorflow import trainer

    loader = tf_loader(dense, 4, shuffle=True)
    construct = trainer.TFEpochIterator

    def on_another_thread(**arguments):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(construct, **arguments).result()

    monkeypatch.setattr(trainer, "TFEpochIterator", on_another_thread)
    with pytest.raises(RuntimeError, match=r"cannot tell whether Keras.*to_tf_dataset"):
        model.predict(loader, verbose=0)
    monkeypatch.undo()
    renamed = construct.__init__.__code__.replace(co_qualname="Batches.__init__")
    monkeypatch.setattr(construct.__init__, "__code__", renamed)
    with pytest.raises(RuntimeError, match="cannot tell whether Keras"):
        model.fit(loader, class_weight={0: 2, 1: 3})


@pytest.mark.parametrize("moved", ["data_adapter", "tf_dataset_adapter"])
def test_only_fit_stops_if_keras_moves_its_adapters(model, dense, monkeypatch, moved):
    monkeypatch.setitem(sys.modules, f"keras.src.trainers.data_adapters.{moved}", None)
    for name in "merlin.loader.frameworks.tensorflow.keras", "merlin.loader.tensorflow":
        monkeypatch.delattr(name)  # Both are put back afterwards.
        monkeypatch.delitem(sys.modules, name)
    loader = importlib.import_module("merlin.loader.tensorflow").Loader(dense, 4)
    assert ids(loader) == ALL
    with pytest.raises(ValueError, match=r"adapters have moved.*to_tf_dataset\(\)"):
        model.fit(loader)
    model.fit(loader.to_tf_dataset(), shuffle=False)
    assert model.log.rows["train"] == [ALL]


def test_fit_resumes_from_a_state_that_a_callback_saved(keras, model, tf_loader, dense):
    first, second = (tf_loader(dense, 4, shuffle=True) for _ in range(2))
    states = []
    save = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: states.append(first.state_dict()))
    model.fit(first, epochs=2, callbacks=[save])
    second.load_state_dict(states[0])
    next(second)
    second.load_state_dict(second.state_dict())
    model.fit(second, epochs=3, initial_epoch=1)
    expected = orders(dense, 3)
    assert model.log.rows["train"][2:] == [expected[1][4:], expected[2]]


@pytest.mark.parametrize(
    ("together", "options"),
    [(1, {}), (2, {}), (1, {"class_weight": {0: 2, 1: 1}, "steps_per_epoch": 6})],
)
def test_the_state_counts_the_batches_that_were_trained_on(
    keras, model, tf_loader, dense, together, options
):
    loader, reference, states = tf_loader(dense, 4, True), tf_loader(dense, 4, True), []
    save = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: states.append(loader.state_dict())
    )
    model.compile("sgd", "mse", jit_compile=False, steps_per_execution=together)
    model.fit(loader, epochs=2, callbacks=[save], **options)
    expected = [reference.state_dict() for _ in reference.epochs(2)]
    assert states == expected[together - 1 :: together]


def test_batches_that_were_fetched_but_never_trained_on_come_again(model, tf_loader, dense):
    loader = tf_loader(dense, 4)
    for _ in range(2):  # With class weights, Keras reads ahead by itself.
        model.fit(loader, steps_per_epoch=2, class_weight={0: 2, 1: 1})
    assert model.log.rows["train"] == [ALL[:8], ALL[8:16]]


@pytest.mark.parametrize("steps", [None, 4])
def test_a_new_loader_starts_where_initial_epoch_implies(model, tf_loader, dense, steps):
    model.fit(tf_loader(dense, 4, shuffle=True), epochs=4, steps_per_epoch=steps)
    model.fit(tf_loader(dense, 4, shuffle=True), epochs=4, steps_per_epoch=steps, initial_epoch=2)
    placed = tf_loader(dense, 4, shuffle=True)
    placed.set_epoch(0)
    model.fit(placed, epochs=3, steps_per_epoch=steps, initial_epoch=2)
    rows = model.log.rows["train"]
    assert rows[4:] == [rows[2], rows[3], rows[0]]


def test_a_callback_may_set_the_epoch_of_an_endless_pass(keras, model, tf_loader, dense):
    loader = tf_loader(dense, 4, shuffle=True)
    place = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: loader.set_epoch(epoch))
    model.fit(loader, epochs=2, steps_per_epoch=2, callbacks=[place])
    assert model.log.rows["train"] == [rows[:8] for rows in orders(dense, 2)]


@pytest.mark.parametrize("metrics", [{}, {"metrics": ["mae"]}, {"weighted_metrics": ["mae"]}])
@pytest.mark.parametrize("as_data_set", [False, True])
def test_no_loss_or_metric_counts_filler(model, tf_loader, metrics, as_data_set):
    rows = Dataset({"id": range(5), "label": [row + 1.0 for row in range(5)]}, targets="label")
    loader = tf_loader(rows, 4, pad_last=True)
    loader = loader.to_tf_dataset().prefetch(1) if as_data_set else loader
    model.compile("sgd", "mse", jit_compile=False, **metrics)
    logged = model.fit(loader, validation_data=loader).history
    results = model.evaluate(loader, verbose=0, return_dict=True)
    assert [*np.ravel([*logged.values()]), *results.values()] == pytest.approx(
        [1] * 3 * len(results)
    )


def test_ranks_keep_their_filler_and_so_need_weighted_metrics(model, tf_loader):
    rows = Dataset({"id": range(5), "label": [row + 1.0 for row in range(5)]}, targets="label")
    ranks = [tf_loader(rows, 4, pad_last=True, global_size=2, global_rank=rank) for rank in (0, 1)]
    model.compile("sgd", "mse", jit_compile=False, weighted_metrics=["mae"])
    results = [model.evaluate(loader, verbose=0) for loader in ranks]
    assert np.mean(results, axis=0) == pytest.approx([1, 1])
    model.compile("sgd", "mse", jit_compile=False, metrics=["mae"])
    with pytest.raises(ValueError, match=r"count the filler.*weighted_metrics="):
        model.evaluate(ranks[0], verbose=0)


def test_counts_are_exact_or_refused_where_filler_stays(keras, model, tf_loader):
    rows = Dataset({"id": [1] * 5, "label": [1.0] * 5}, targets="label")
    ranks = [tf_loader(rows, 4, pad_last=True, global_size=2, global_rank=rank) for rank in (0, 1)]
    options = {"jit_compile": False, "weighted_metrics": [keras.metrics.TruePositives()]}
    model.compile("sgd", keras.losses.MeanSquaredError(reduction="sum"), **options)
    assert sum(model.evaluate(loader, verbose=0)[1] for loader in ranks) == 5
    model.compile("sgd", "mse", **options)
    with pytest.raises(ValueError, match=r"would be too high.*without pad_last"):
        model.evaluate(ranks[0], verbose=0)


def test_a_data_set_predicts_in_order_and_keeps_its_filler_for_other_loops(model, tf_loader, dense):
    dataset = tf_loader(dense, 5, shuffle=True, pad_last=True).to_tf_dataset()
    assert model.predict(dataset, verbose=0).ravel().tolist() == ALL
    model.fit(dataset, shuffle=False)
    assert np.concatenate([weights for *_, weights in dataset]).tolist() == [1] * ROWS + [0, 0]


def test_steps_per_epoch_goes_on_across_epochs_and_calls(model, tf_loader, dense):
    loader, validation = tf_loader(dense, 4), tf_loader(dense, 4)
    model.fit(loader, epochs=3, steps_per_epoch=4, validation_data=validation, validation_steps=2)
    model.fit(loader, steps_per_epoch=1)
    model.fit(loader, steps_per_epoch=1)
    assert model.log.rows["train"] == [ALL[:16], ALL[16:] + ALL[:8], ALL[8:], ALL[:4], ALL[4:8]]
    assert model.log.rows["test"] == [ALL[:8]] * 3


def test_steps_per_execution_loses_no_row(model, tf_loader, dense):
    model.compile("sgd", "mse", jit_compile=False, steps_per_execution=4)
    model.fit(tf_loader(dense, 4, shuffle=True), epochs=2)
    assert model.log.rows["train"] == orders(dense, 2)


def test_evaluate_covers_every_row(model, tf_loader, dense):
    expected = np.mean([(row - row % 2) ** 2 for row in ALL])
    assert model.evaluate(tf_loader(dense, 4, shuffle=True), verbose=0) == pytest.approx(expected)


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"pad_last": True}])
@pytest.mark.parametrize("targets", ["label", None])
def test_predict_gives_one_result_a_row_in_the_datas_order(
    model, tf_loader, path, targets, options
):
    loader = tf_loader(Dataset(path, targets=targets), 4, **options)
    assert model.predict(loader, verbose=0).ravel().tolist() == ALL
    assert loader.epoch == 0


def test_the_mask_becomes_sample_weights_even_if_a_map_drops_it(model, tf_loader, dense):
    loader = tf_loader(dense, 5, pad_last=True).map(lambda x, y: ({"id": x["id"]}, y))
    model.fit(loader)
    assert model.log.weights["train"][0] == pytest.approx([25 / ROWS] * ROWS + [0, 0])


@pytest.mark.parametrize("pad_last", [False, True])
def test_a_map_adds_sample_weights(model, tf_loader, dense, pad_last):
    model.fit(tf_loader(dense, 5, pad_last=pad_last).map(lambda x, y: (x, y, y + 1)))
    expected = [(row % 2 + 1) * (25 / ROWS if pad_last else 1) for row in ALL] + [0, 0] * pad_last
    assert model.log.weights["train"][0] == pytest.approx(expected)


def test_class_weight_applies_to_training_only(model, tf_loader, dense):
    validation = tf_loader(dense, 5)
    model.fit(tf_loader(dense, 5), class_weight={0: 2, 1: 3}, validation_data=validation)
    assert model.log.weights == {"train": [[row % 2 + 2 for row in ALL]], "test": [[1] * ROWS]}


def test_arguments_that_keras_would_ignore_are_refused(model, tf_loader, dense):
    with pytest.raises(ValueError, match="cannot take y="):
        model.fit(tf_loader(dense, 5), np.zeros(ROWS))
    with pytest.raises(ValueError, match="cannot take sample_weight="):
        model.evaluate(tf_loader(dense, 5), sample_weight=np.zeros(ROWS))
    with pytest.raises(ValueError, match=r"class_weight.*pad_last"):
        model.fit(tf_loader(dense, 5, pad_last=True), class_weight={0: 2})
    with pytest.raises(ValueError, match="at least one batch"):
        model.fit(tf_loader(table(0), 50))


@pytest.mark.filterwarnings("error:The structure of")
def test_a_functional_model_with_several_targets_and_padding(keras, tf_loader, path):
    rows = keras.Input((), name="id")
    heads = {name: keras.layers.Reshape((1,), name=name)(rows) for name in ("price", "label")}
    model = keras.Model({"id": rows}, heads)
    model.compile("sgd", dict.fromkeys(heads, "mse"), weighted_metrics={"price": "mae"})
    source = Dataset(path, columns=["id", "price", "label"], targets=["price", "label"])
    results = model.evaluate(tf_loader(source, 5, pad_last=True), verbose=0, return_dict=True)
    assert results["price_mae"] == pytest.approx(np.mean(ALL) / 2)


def test_a_model_without_targets_trains_on_its_own_loss(keras, tf_loader, path):
    class Mean(keras.Model):
        def build(self, shapes):
            self.mean = self.add_weight(shape=(), initializer="zeros")

        def call(self, features):
            self.add_loss(keras.ops.mean((features["price"] - self.mean) ** 2))
            return features["price"]

    model = Mean()
    model.compile(keras.optimizers.SGD(0.5))
    model.fit(tf_loader(path, ROWS), verbose=0)
    assert float(model.mean) == pytest.approx(5.5)


@pytest.mark.parametrize("lists", ["columns", "native"])
def test_a_model_gets_ragged_tensors(keras, tf_loader, data, lists):
    class Lengths(keras.Model):
        def call(self, features):
            return features["history"].row_lengths()

    lengths = Lengths().predict(tf_loader(data, 4, lists=lists), verbose=0)
    assert lengths.tolist() == [row % 4 for row in ALL]


def test_a_live_table_is_not_read_ahead(keras, model, tf_loader, dense):
    vectors = pytest.importorskip("tensorflow").Variable(np.zeros((ROWS, 1), "float32"))
    loader = tf_loader(dense, 4, transforms=[EmbeddingOperator(vectors, "id", "steps")])
    loader.map(lambda features, label: (features, label, features["steps"][:, 0]))
    count = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: vectors.assign(vectors + 1)
    )
    model.fit(loader, callbacks=[count])
    assert model.log.weights["train"] == [[row // 4 for row in ALL]]


def test_mirrored_strategy(keras, path, dense):
    """Logical devices can be chosen only in a new process."""
    printed, _ = run("-m", "tests.loaders.mirrored", path)
    results = json.loads(printed.splitlines()[-1])
    assert results["rows"] == [[row, [row] * (row % 4)] for row in ALL]
    assert results["first_sizes"] == [2, 2]
    assert [sorted(rows) for rows in results["fit_data_set"]] == [ALL] * 2
    assert results["fit_loader"] == [sorted(rows) for rows in orders(dense, 2, drop_last=True)]
    assert (results["epoch"], results["predicted"]) == (2, ALL)
    assert results["real_rows"] == ROWS
    assert "'history'" in results["flat"]
    assert results["device"].endswith("CPU:1")
