"""Random training runs against the frameworks' own code, and their tensors as input."""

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
from tests.sharded.cases import (
    ACTIVATIONS,
    IDS,
    VIDEO,
    assert_close,
    one_feature,
    padded,
    random_lists,
    state,
    tpu_features,
    train,
)

pytestmark = pytest.mark.heavy

ROWS, DIM, BATCH, STEPS = 23, 6, 10, 5


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture
def table(rng):
    return rng.standard_normal((ROWS, DIM), np.float32)


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_activations_and_gradients_match_tpu_embedding_for_serving(
    engine, tf, rng, table, combiner
):
    api, lengths = tf.tpu.experimental.embedding, {"weighted": 0, "plain": 0, "sequence": 3}
    their_table = api.TableConfig(ROWS, DIM, tf.constant_initializer(table), None, combiner, "t")
    their_features = {name: api.FeatureConfig(their_table, n) for name, n in lengths.items()}
    theirs = api.TPUEmbeddingForServing(their_features, None)
    variable = theirs.embedding_tables[their_table]
    config = TableConfig("t", ROWS, DIM, combiner=combiner, initializer=table)
    ours = engine(
        [FeatureConfig(name, config, n, keep="first") for name, n in lengths.items()], SGD(0.1), 3
    )

    for _ in range(STEPS):
        ids = {
            name: tf.ragged.constant(random_lists(rng, BATCH, ROWS)).to_sparse() for name in lengths
        }
        values = rng.uniform(0.2, 2, len(ids["weighted"].values)).astype(np.float32)
        weights = dict.fromkeys(lengths) | {"weighted": ids["weighted"].with_values(values)}
        with tf.GradientTape() as tape:
            tape.watch(variable)
            expected = theirs(ids, weights)
        gradients = {name: rng.standard_normal(a.shape, np.float32) for name, a in expected.items()}
        gradient = tape.gradient(
            expected, variable, {k: tf.constant(g) for k, g in gradients.items()}
        )
        variable.assign_sub(0.1 * tf.convert_to_tensor(gradient))

        routed = ours.preprocess(ids, weights)
        assert_close(ours.lookup(routed), {name: expected[name].numpy() for name in lengths})
        ours.apply_gradients(routed, gradients)
        assert_close(ours.weights("t"), variable.numpy())


def random_steps(sharded, rng):
    """Train on random bags, and yield each step's distinct rows and their summed gradients."""
    for _ in range(STEPS):
        lists = random_lists(rng, BATCH, ROWS, 3)
        gradient = rng.standard_normal((BATCH, DIM), np.float32)
        sharded.apply_gradients(sharded.preprocess({"ids": lists}), {"ids": gradient})
        counts = np.array([np.bincount(np.array(row, int), minlength=ROWS) for row in lists])
        rows = np.flatnonzero(counts.any(axis=0))
        yield rows, (counts.T @ gradient)[rows].astype(np.float32)


def test_adam_matches_torch_sparse_adam(engine, torch, rng, table):
    weight = torch.nn.Parameter(torch.tensor(table))
    optimizer = torch.optim.SparseAdam([weight], 0.05, (0.8, 0.95), 1e-4)
    ours = engine(one_feature(table), Adam(0.05, 0.8, 0.95, 1e-4), 4)
    for rows, gradient in random_steps(ours, rng):
        optimizer.zero_grad()
        vectors = torch.nn.functional.embedding(torch.tensor(rows), weight, sparse=True)
        vectors.backward(torch.tensor(gradient))
        optimizer.step()
        slots = [optimizer.state[weight][name].numpy() for name in ("exp_avg", "exp_avg_sq")]
        assert_close(ours.weights("table"), weight.detach().numpy())
        assert_close(list(ours.slots("table").values()), slots)


def test_adagrad_matches_tensorflows_sparse_op(engine, tf, rng, table):
    weight, accumulator = tf.Variable(table), tf.Variable(np.full_like(table, 0.3))
    ours = engine(one_feature(table), Adagrad(0.05, 0.3), 4)
    for rows, gradient in random_steps(ours, rng):
        tf.raw_ops.ResourceSparseApplyAdagrad(
            var=weight.handle, accum=accumulator.handle, lr=0.05, grad=gradient, indices=rows
        )
        assert_close(ours.weights("table"), weight.numpy())
        assert_close(ours.slots("table"), {"accumulators": accumulator.numpy()})


@pytest.mark.parametrize(
    ("power", "l1", "l2"), [(-0.5, 0.0, 0.0), (-0.5, 1.5, 0.2), (-0.3, 0.5, 1.0)]
)
def test_ftrl_matches_tensorflows_sparse_op(engine, tf, rng, table, power, l1, l2):
    weight, accumulator, linear = map(tf.Variable, (table, np.full_like(table, 0.1), 0 * table))
    handles = {"var": weight.handle, "accum": accumulator.handle, "linear": linear.handle}
    ours = engine(one_feature(table), FTRL(0.2, power, l1, l2), 4)
    for rows, gradient in random_steps(ours, rng):
        tf.raw_ops.ResourceSparseApplyFtrl(
            **handles, grad=gradient, indices=rows, lr=0.2, l1=l1, l2=l2, lr_power=power
        )
        assert_close(ours.weights("table"), weight.numpy())
        assert_close(
            list(ours.slots("table").values()), [accumulator.numpy(), linear.numpy()], 1e-4
        )
        assert np.array_equal(ours.weights("table") == 0, weight.numpy() == 0)


def entries(lists):
    """The indices, values and shape of a sparse tensor, out of order."""
    dense = padded(lists)
    return np.argwhere(dense >= 0)[::-1].copy(), dense[dense >= 0][::-1].copy(), dense.shape


def torch_sparse(torch, indices, values, shape):
    return torch.sparse_coo_tensor(indices.T, values, shape, check_invariants=True)


def nested(torch, lists, layout):
    return torch.nested.nested_tensor(list(map(torch.tensor, lists)), layout=layout)


TENSORS = {
    "tf dense": ("tensorflow", lambda tf, lists: tf.constant(padded(lists))),
    "tf ragged": ("tensorflow", lambda tf, lists: tf.ragged.constant(lists)),
    "tf sparse": ("tensorflow", lambda tf, lists: tf.SparseTensor(*entries(lists))),
    "torch dense": ("torch", lambda torch, lists: torch.tensor(padded(lists))),
    "torch jagged": ("torch", lambda torch, lists: nested(torch, lists, torch.jagged)),
    "torch nested": ("torch", lambda torch, lists: nested(torch, lists, torch.strided)),
    "torch coo": ("torch", lambda torch, lists: torch_sparse(torch, *entries(lists))),
    "torch csr": (
        "torch",
        lambda torch, lists: torch_sparse(torch, *entries(lists)).to_sparse_csr(),
    ),
    "jax dense": ("jax.numpy", lambda jnp, lists: jnp.asarray(padded(lists))),
    "jax sparse": (
        "jax.experimental.sparse",
        lambda sparse, lists: sparse.BCOO(entries(lists)[1::-1], shape=entries(lists)[2]),
    ),
}


@pytest.mark.filterwarnings("ignore:.*(prototype|beta|invariant)")
@pytest.mark.parametrize("kind", TENSORS)
def test_tensors_give_the_tpu_figures_as_lists_do(kind, shards, sharding):
    module, convert = TENSORS[kind]
    inputs = {name: convert(pytest.importorskip(module), lists) for name, lists in IDS.items()}
    assert_close(ShardedEmbedding(tpu_features(sharding), None, shards).lookup(inputs), ACTIVATIONS)
    for lengths in [(None, None, None), (2, 2, 3)]:
        pair = [
            ShardedEmbedding(tpu_features(sharding, lengths), Adagrad(0.1), shards) for _ in "ab"
        ]
        assert train(pair[0], inputs) == train(pair[1], IDS)
        assert_close(*map(state, pair), 0)


def test_ragged_and_sparse_tensors_may_have_slots(tf):
    ragged = tf.ragged.constant([[[0, 1], []], [[2], [3]]])
    expected = [[VIDEO[0] + VIDEO[1], np.zeros(4)], VIDEO[2:4]]
    for ids in (ragged, ragged.to_sparse()):
        assert_close(
            ShardedEmbedding(one_feature(), shards=2).lookup({"ids": ids})["ids"], expected
        )


def test_a_sparse_sequence_keeps_its_gaps(tf):
    ids = tf.SparseTensor([[0, 1], [0, 2]], [3, 4], [1, 3])
    activations = ShardedEmbedding(one_feature(length=2)).lookup({"ids": ids})
    assert_close(activations["ids"], [[np.zeros(4), VIDEO[3]]])
