"""Padding and nulls are no ids, however they reach the tables, and use up no length."""

import gc
import importlib

import numpy as np
import pytest

from merlin.loader import Batch, Dataset, LoaderBase, ScalarColumn, Workflow
from merlin.loader.columns import marks
from merlin.loader.ops import Categorify, Padding, Preprocess, Rename
from merlin.loader.sharded import SGD, FeatureConfig, ShardedEmbedding, TableConfig
from tests.sharded.cases import assert_close

ROWS = np.float32([[100], [1], [2], [3]])
LISTS = [[2], [1, 3], [], [0, 2], [3, 3, 3, 0], [1]]
MEANS = [2, 2, 0, 51, 27.25, 1]


def tables(make=ShardedEmbedding, length=None, ids=None, **options):
    table = TableConfig("t", None if ids else 4, 1, ids=ids, initializer=ROWS)
    return make([FeatureConfig("seen", table, length, **options)], SGD(1))


def found(sharded, inputs):
    return sharded.lookup(inputs)["seen"][..., 0].tolist()


def loader_of(framework, *arguments, **options):
    pytest.importorskip(framework)
    return importlib.import_module(f"merlin.loader.{framework}").Loader(*arguments, **options)


@pytest.mark.heavy
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax"])
def test_a_loaders_padding_is_not_looked_up(framework, side):
    steps = list(loader_of(framework, {"seen": LISTS}, 2, transforms=[Padding(4, side=side)]))
    assert [one for x, _ in steps for one in found(tables(), {"seen": x["seen"]})] == MEANS


@pytest.mark.heavy
@pytest.mark.parametrize("lists", ["flat", "native", "columns"])
@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_a_loaders_null_ids_are_not_looked_up(framework, lists):
    for rows, expected in [(["b", None], [2, 0]), ([["b", None], [None]], [2, 0])]:
        options = {"transforms": ["seen"] >> Categorify(["a", "b"]), "lists": lists}
        steps = loader_of(framework, {"seen": rows * 2}, 2, **options)
        assert [found(tables(), x) for x, _ in steps] == [expected] * 2


@pytest.mark.heavy
def test_padding_that_is_text_is_not_an_unknown_id():
    steps = loader_of("torch", {"seen": [["b"], ["c", "new"]] * 2}, 2, transforms=[Padding(3)])
    assert [found(tables(ids=["a", "b", "c"]), x) for x, _ in steps] == [[1, 2.5]] * 2


@pytest.mark.heavy
def test_pytorch_tables_do_not_train_on_padding(make, torch):
    sharded = make([FeatureConfig("seen", TableConfig("t", 4, 1, initializer=ROWS))], SGD(1))
    loader = loader_of("torch", {"seen": LISTS[:2]}, 2, transforms=[Padding(4)])
    served = (["seen"] >> Padding(4)).transform({"seen": LISTS[:2]}).to_dict()
    for inputs in [loader.peek()[0], served, {"seen": torch.as_tensor(served["seen"])[:, :3]}]:
        sharded(inputs)["seen"].sum().backward()
        sharded.step()
    assert_close(sharded.weights("t")[:, 0], [100, -0.5, -1, 1.5])


@pytest.mark.heavy
def test_padding_whose_mark_is_lost_is_refused():
    loader = loader_of("torch", {"seen": LISTS[:2]}, 2, transforms=[Padding(4, mask=True)])
    x, _ = loader.peek()
    with pytest.raises(ValueError, match=r"'seen'.*copy of a padded column.*mask=True"):
        found(tables(), {"seen": x["seen"].clone()})
    assert found(tables(), {name: each.clone() for name, each in x.items()}) == [2, 2]
    x["seen"][:, -1] = 3
    with pytest.raises(ValueError, match="changed in place"):
        found(tables(), {"seen": x["seen"]})


@pytest.mark.heavy
def test_keras_refuses_padding_that_it_cannot_tell_from_ids(keras):
    from merlin.loader.sharded.keras import DistributedEmbedding

    def predict(padding):
        ids = {"seen": keras.Input((4,), dtype="int64", name="seen")}
        model = keras.Model(ids, tables(DistributedEmbedding)(ids)["seen"])
        loader = loader_of("tensorflow", {"seen": LISTS}, 6, transforms=[padding])
        return model.predict(loader, verbose=0)[:, 0].tolist()

    gc.collect()  # An earlier graph's padding stays declared until it has been collected.
    assert predict(Padding(4, -1)) == MEANS
    with pytest.raises(Exception, match="copy of a padded column"):
        predict(Padding(4))
    gc.collect()  # A forked worker would abort if it freed the iterator that the error holds.


def test_a_served_request_keeps_its_padding_and_nulls_absent():
    workflow = Workflow(["seen"] >> Padding(4)).fit(Dataset({"seen": LISTS}))
    assert found(tables(), workflow.transform({"seen": LISTS}).to_dict()) == MEANS
    for hidden in (0, 3, 99):
        ids = np.array([2, hidden])
        assert found(tables(), Batch({"seen": ScalarColumn(ids, [True, False])}).to_dict()) == [
            2,
            0,
        ]
    assert marks.valid_of(ids) is None


def test_a_mark_goes_with_its_array():
    def count():
        return sum(map(len, marks._BY_PAGE.values()))

    view = Batch({"seen": ScalarColumn([2, 0, 1], [True, False, True])}).to_dict()["seen"][::-2]
    assert marks.valid_of(view).tolist() == [True, True]
    before = count()
    del view
    assert count() < before


SEQUENCES = [[-1, -1, 1, 2], [-1, -1, -1, 3], [1, -1, -1, -1], [-1] * 4, [-1, 1, 2, 3]]
CUTS = [
    ({"keep": "first"}, [[1, 2], [0, 3], [1, 0], [0, 0], [1, 2]]),
    ({"keep": "last"}, [[1, 2], [0, 3], [1, 0], [0, 0], [2, 3]]),
    ({"keep": "first", "count_padding": True}, [[0, 0], [0, 0], [1, 0], [0, 0], [0, 1]]),
]


@pytest.mark.parametrize(("options", "expected"), CUTS)
def test_padding_does_not_use_up_a_sequences_length(options, expected):
    sharded = tables(length=2, **options)
    assert found(sharded, {"seen": np.array(SEQUENCES)}) == expected
    assert found(sharded, {"seen": np.array(SEQUENCES)[..., None]}) == expected


@pytest.mark.heavy
@pytest.mark.parametrize(("options", "expected"), [*CUTS, ({}, None)])
def test_a_graph_cuts_sequences_as_the_host_does(tf, options, expected):
    from merlin.loader.sharded.keras import DistributedEmbedding

    call = tf.function(tables(DistributedEmbedding, 2, **options), autograph=False)
    ragged = tf.ragged.constant([[1, 2, 3], [], [2]])
    for ids in (tf.constant(SEQUENCES), ragged, ragged.to_sparse()):
        if expected is None:
            with pytest.raises(tf.errors.InvalidArgumentError, match="keep='last'"):
                call({"seen": ids})
        else:
            host = found(tables(length=2, **options), {"seen": ids})
            assert call({"seen": ids})["seen"][..., 0].numpy().tolist() == host


def test_a_longer_list_is_cut_only_if_it_is_known_which_end_matters():
    sharded = tables(length=2)
    assert found(sharded, {"seen": np.array(SEQUENCES[:4])}) == CUTS[0][1][:4]
    with pytest.raises(ValueError, match=r"'seen'.*max_sequence_length=2.*keep='last'"):
        found(sharded, {"seen": [[1, 2, 3]]})
    assert found(tables(length=2, keep="last"), {"seen": [[1, 2, 3], [3]]}) == [[2, 3], [3, 0]]

    def routed(data, sharded):
        *_, (batch, _) = LoaderBase(data, 1, transforms=[Preprocess(sharded)])
        return found(sharded, batch["routed"])

    log = Dataset({"user": [1] * 4, "item": [1, 2, 3, 1], "time": range(4)})
    history = Workflow(["item_history"] >> Rename(name="seen"))
    rows = history.fit_transform(log.with_history("item", "user", "time", 3))
    assert routed(rows, sharded) == [[2, 3]]
    assert routed(rows, tables(length=2, keep="first")) == [[1, 2]]
    assert routed({"seen": [[1, 2, 3]]}, sharded) == [[1, 2]]
