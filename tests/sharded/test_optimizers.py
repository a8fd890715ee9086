import numpy as np
import pytest

from merlin.loader.sharded import (
    FTRL,
    SGD,
    Adagrad,
    Adam,
    FeatureConfig,
    ShardedEmbedding,
    TableConfig,
)
from tests.sharded.cases import VIDEO, assert_close, one_feature

OPTIMIZERS = [SGD(0.1), Adagrad(0.1), Adam(0.1), FTRL(0.1, l1=0.5, l2=0.2), FTRL(0.1, -0.3)]
CONVERTERS = [
    pytest.param(("numpy", "asarray"), id="numpy"),
    *(
        pytest.param(names, id=names[0], marks=pytest.mark.heavy)
        for names in [("torch", "tensor"), ("jax.numpy", "asarray"), ("tensorflow", "constant")]
    ),
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
@pytest.mark.parametrize("converter", CONVERTERS)
def test_the_formulas_give_the_kernels_results_on_any_arrays(optimizer, converter):
    convert = getattr(pytest.importorskip(converter[0]), converter[1])
    table, *gradients = np.random.default_rng(0).standard_normal((4, 6, 37), np.float32)
    sharded = ShardedEmbedding(one_feature(table), optimizer, 2)
    arrays = [convert(array) for array in (table, *sharded.slots("table").values())]
    for step, gradient in enumerate(gradients):
        sharded.apply_gradients({"ids": np.arange(6)}, {"ids": convert(gradient)})
        arrays = optimizer.update(arrays, convert(gradient), step)
    assert_close(
        np.array(arrays), [sharded.weights("table"), *sharded.slots("table").values()], 1e-4
    )


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_rows_outside_the_batch_keep_their_weights_and_slots(engine, optimizer):
    sharded = engine(one_feature(), optimizer, 3)
    gradients = {"ids": np.ones((2, 4), np.float32)}
    sharded.apply_gradients(sharded.preprocess({"ids": [0, 1]}), gradients)
    before = np.array([sharded.weights("table"), *sharded.slots("table").values()])
    sharded.apply_gradients(sharded.preprocess({"ids": [5, -1]}), gradients)
    after = np.array([sharded.weights("table"), *sharded.slots("table").values()])
    assert np.flatnonzero((before != after).any(axis=(0, 2))).tolist() == [5]


def test_a_learning_rate_may_follow_the_step(engine):
    sharded = engine(one_feature(), SGD(lambda step: 10.0**step), 2)
    for _ in range(3):
        sharded.apply_gradients(sharded.preprocess({"ids": [0]}), {"ids": np.ones((1, 4))})
    assert_close(sharded.weights("table")[0], VIDEO[0] - 111)
    assert sharded.step == 3


def two_tables(first, second):
    options = {"a": first, "b": second}
    return [
        FeatureConfig(name, TableConfig(name, 1, 1, initializer=0, optimizer=optimizer))
        for name, optimizer in options.items()
    ]


@pytest.mark.parametrize(("shared", "expected"), [(SGD(2), -2), (None, 0)])
def test_a_tables_optimizer_overrides_and_a_table_without_any_is_frozen(engine, shared, expected):
    sharded = engine(two_tables(SGD(5), None), shared, 2)
    routed = sharded.preprocess({"a": [0], "b": [0]})
    sharded.apply_gradients(routed, {"a": np.ones((1, 1)), "b": np.ones((1, 1))})
    assert (sharded.weights("a").item(), sharded.weights("b").item()) == (-5, expected)


def test_a_bad_scheduled_rate_is_refused_before_any_change():
    sharded = ShardedEmbedding(two_tables(SGD(), FTRL(lambda step: 0.1 * step)))
    with pytest.raises(ValueError, match="FTRL's learning_rate"):
        sharded.apply_gradients({"a": [0], "b": [0]}, {"a": [[1]], "b": [[1]]})
    assert (sharded.weights("a").item(), sharded.step) == (0, 0)


@pytest.mark.parametrize("rate", [0.0, -1.0, np.nan])
def test_a_bad_rate_in_an_array_is_refused_before_any_change(rate):
    sharded = ShardedEmbedding(one_feature(), FTRL(lambda step: np.where(step < 5, rate, 1.0)))
    with pytest.raises(ValueError, match="learning_rate must be"):
        sharded.apply_gradients({"ids": [1]}, {"ids": np.ones((1, 4))})
    assert_close(sharded.weights("table"), VIDEO)
