import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from merlin.loader import Batch, Dataset, Vocabulary, Workflow
from merlin.loader.ops import Categorify, HashBucket, NegativeSampler, NextItem
from merlin.loader.ops.id_pool import _alias_table
from tests.graph.running import load, make_loader, steps_of, with_nulls

ROWS = {"item": np.arange(12)}


def negatives(loader):
    return [features["negatives"].to_list() for features, _ in steps_of(loader)]


@pytest.mark.parametrize(
    ("weights", "shares"), [(None, [0.25] * 4), ([1, 0, 6, 3], [0.1, 0, 0.6, 0.3])]
)
def test_ids_are_drawn_in_proportion(weights, shares):
    ids = np.array([40, 10, 30, 20], "int32")
    result = load(ROWS, [NegativeSampler(ids, 2000, "negatives", weights, blind=True)])["negatives"]
    assert (result.shape, result.dtype) == ((12, 2000), np.int32)
    assert [(result.values == each).mean() for each in ids] == pytest.approx(shares, rel=0.05)


@given(st.lists(st.integers(0, 4) | st.floats(0, 1e300), min_size=1).filter(any))
def test_the_alias_table_gives_each_id_exactly_its_share(weights):
    weights = np.array(weights, float)
    chances, aliases = _alias_table(weights)
    chances = chances.clip(0, 1)
    shares = (chances + np.bincount(aliases, 1 - chances, len(weights))) / len(weights)
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=1e-12)
    assert not shares[weights == 0].any()


def test_draws_differ_by_step_and_epoch_and_resume_exactly():
    sampler = [NegativeSampler(np.arange(10**6), 2, "negatives", blind=True)]
    loader = make_loader(ROWS, sampler, 4)
    first, second = negatives(loader), negatives(loader)
    assert len({str(batch) for batch in first + second}) == 6
    interrupted, resumed = make_loader(ROWS, sampler, 4), make_loader(ROWS, sampler, 4)
    next(interrupted)
    resumed.load_state_dict(interrupted.state_dict())
    assert negatives(resumed) == first[1:]


def test_a_seeded_request_is_repeatable():
    graph = ["item"] >> NegativeSampler(np.arange(10**6), 2, "n")
    draws = [graph.transform(Batch(ROWS, seed=seed))["n"].to_list() for seed in (-1, -1, 2)]
    assert draws[0] == draws[1] != draws[2]


def test_a_row_never_draws_its_own_ids():
    data = {"item": ["a", "?", None], "seen": [["b", "c"], ["d"], []]}
    sampler = NegativeSampler(list("abcd"), 100, "n", columns=["item", "seen"])
    drawn = load(data, [sampler])["n"].to_list()
    assert list(map(set, drawn)) == [set("d"), set("abc"), set("abcd")]


@pytest.mark.parametrize("ids", [[7, 8], [7, 8, 7, 7]])
@pytest.mark.parametrize("items", [[7, 8, 9], np.array([7, 8, np.nan]), [[7], [8, 8], []]])
def test_the_selected_columns_are_the_positives(ids, items):
    graph = ["item"] >> NegativeSampler(ids, 50, "n")
    for transforms in graph, Workflow(graph["n"]).fit({"item": items}):
        drawn = load({"item": items}, transforms)["n"].to_list()
        assert list(map(set, drawn)) == [{8}, {7}, {7, 8}]


def test_the_next_item_is_a_positive_too():
    graph = ["seen"] >> NextItem("next") >> NegativeSampler([1, 2, 3], 50, "n")
    assert set(load({"seen": [[1, 2]]}, graph)["n"][0]) == {3}


@pytest.mark.parametrize("ids", [None, range(5)])
@pytest.mark.parametrize("per_batch", [False, True])
def test_the_codes_of_unknown_ids_and_padding_are_never_drawn(ids, per_batch):
    data = {"item": [*range(20), 70, 70, 80, 80, 90, 90]}
    sampler = NegativeSampler(ids, 99, "n", log_q=True, per_batch=per_batch)
    graph = ["item"] >> Categorify(min_count=2, start=2, unknown=1) >> sampler
    result = Workflow(graph).fit(data).transform(data, training=True).to_dict()
    assert set(result["n"].ravel()) == {2, 3, 4}
    np.testing.assert_allclose(np.exp(result["n__log_q"]), 1 / 3, rtol=1e-6)
    assert not result["item__log_q"][:20].any()


def test_the_bucket_of_nulls_is_never_drawn():
    graph = ["item"] >> HashBucket(2) >> NegativeSampler(range(3), 50, "n")
    assert set(load({"item": [None, 4]}, graph)["n"][0]) == {0, 1}
    with pytest.raises(ValueError, match=r"no ids to be drawn from but the codes \[2\]"):
        make_loader(ROWS, ["item"] >> HashBucket(2) >> NegativeSampler([2], 1, "n"))


def test_raw_ids_are_not_drawn_beside_codes():
    workflow = Workflow(["item"] >> Categorify()).fit(data := Dataset({"item": [2, 2, 1]}))
    raw = workflow.vocabulary("item")
    for ids, columns in (raw, None), (raw, "item"), ([70, 80], "item"):
        with pytest.raises(ValueError, match=r"'item' holds the codes.*before Categorify"):
            make_loader(data, [workflow, NegativeSampler(ids, 2, "n", columns=columns)])
    for ids in range(1, 3), Vocabulary.count(workflow.transform(data), "item"):
        sampler = pickle.loads(pickle.dumps(NegativeSampler(ids, 1, "n", columns="item")))
        assert load(data, [workflow, sampler])["n"].to_list() == [[2], [2], [1]]


def test_a_row_with_nothing_to_draw_is_an_error_and_not_a_hang():
    with pytest.raises(ValueError, match="own ids are all"):
        load({"item": [1]}, [NegativeSampler([1, 2], 1, "n", [1, 0], columns="item")])


def test_the_rows_of_pad_last_get_no_negatives():
    result = load(
        {"item": [1]}, [NegativeSampler([5], 2, "n", columns="item")], batch_size=2, pad_last=True
    )
    assert with_nulls(result["n"]) == [[5, 5], [None, None]]


@pytest.mark.parametrize("weights", [[1], [0, 0], [2, -1], [1, np.nan], ["a", "b"]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weights must be 2"):
        NegativeSampler([1, 2], 1, "n", weights)


@pytest.mark.parametrize("ids", [[], [0.5], [1, None], [[1]]])
def test_bad_ids_are_refused(ids):
    with pytest.raises(ValueError, match="ids must be"):
        NegativeSampler(ids, 1, "n")


@pytest.mark.parametrize("power", [None, 0, 0.5])
def test_learned_ids_are_drawn_by_their_counts_to_the_power(power):
    items = pa.array([5] * 16 + [3] * 4 + [8, None], pa.int32())
    weights = pd.Series(items.drop_null()).value_counts() ** (1 if power is None else power)
    shares = weights / weights.sum()
    graph = ["item"] >> NegativeSampler(k=1000, name="n", power=power, log_q=True)
    workflow = Workflow(graph).fit(Dataset({"item": items}, fill_null=5))
    result = load({"item": [0] * 22}, workflow)
    drawn, logs = result["n"].values.ravel(), result["n__log_q"].values.ravel()
    assert (drawn.dtype, logs.dtype) == (np.int32, np.float32)
    assert [(drawn == each).mean() for each in shares.index] == pytest.approx(shares, abs=0.015)
    np.testing.assert_allclose(logs, np.log(shares[drawn]), rtol=1e-6)
    expected = [*np.log(shares[items.drop_null().to_pylist()]), 0]
    np.testing.assert_allclose(
        load({"item": items}, workflow)["item__log_q"].values, expected, rtol=1e-6
    )


def test_log_q_follows_lists_is_0_for_other_ids_and_changes_no_draw():
    data = {"seen": [["a", "?"], [], ["c", None, "b"]]}
    plain, logged = (
        load(data, ["seen"] >> NegativeSampler(list("abc"), 9, "n", [1, 3, 0], log_q=log_q))
        for log_q in (False, True)
    )
    assert plain["n"].to_list() == logged["n"].to_list()
    assert logged["seen__log_q"].lengths.tolist() == [2, 0, 3]
    np.testing.assert_allclose(np.exp(logged["seen__log_q"].values), [0.25, 1, 1, 1, 0.75])


def test_a_pool_for_the_batch_is_an_extra():
    sampler = NegativeSampler(np.arange(10**6), 5, "n", per_batch=True, log_q=True)
    loader = make_loader(ROWS, ["item"] >> sampler, 4)
    assert loader.output_schema.column_names == ["item", "item__log_q"]
    extras = [features.extras for features, _ in steps_of(loader)]
    assert len({tuple(each["n"]) for each in extras}) == 3
    np.testing.assert_allclose(extras[0]["n__log_q"], [np.log(1e-6)] * 5, rtol=1e-6)


@pytest.mark.parametrize("per_batch", [False, True])
def test_a_saved_workflow_takes_in_new_ids_and_draws_only_for_training(per_batch, tmp_path):
    graph = ["item"] >> NegativeSampler(k=200, name="n", log_q=True, per_batch=per_batch)
    Workflow(graph).fit(Dataset({"item": ["a"]})).save(tmp_path / "saved")
    workflow = Workflow.load(tmp_path / "saved")
    workflow.partial_fit(Dataset({"item": ["b", "b", "a", "b"]}))
    assert list(workflow.transform({"item": "a"}).to_dict()) == ["item"]
    result = pickle.loads(pickle.dumps(workflow)).transform({"item": "a"}, training=True).to_dict()
    assert set(result["n"].ravel()) == ({"a", "b"} if per_batch else {"b"})
    assert result["item__log_q"] == pytest.approx([np.log(0.4)])


def test_power_applies_to_a_given_vocabulary():
    ids = Vocabulary.count(Dataset({"item": [1, 1, 1, 2]}), "item")
    graph = ["item"] >> NegativeSampler(ids, 1, "n", power=2, log_q=True)
    logs = load({"item": [1, 2]}, pickle.loads(pickle.dumps(graph)))["item__log_q"].values
    assert np.exp(logs) == pytest.approx([0.9, 0.1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"per_batch": True, "columns": "item"}, "share their negatives"),
        ({"weights": [1]}, "weights needs ids"),
        ({"ids": [1], "power": 1}, "power applies"),
        ({"power": -1}, "at least 0"),
        ({"ids": [1], "log_q": True}, "In a list"),
        ({"columns": "item"}, "has not been fitted"),
    ],
)
def test_arguments_that_contradict_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        load(ROWS, [NegativeSampler(k=1, name="n", **arguments)])


@pytest.mark.parametrize("form", [lambda sampler: [sampler], lambda sampler: "*" >> sampler])
def test_a_sampler_that_knows_no_positives_asks_for_them(form):
    with pytest.raises(ValueError, match=r"own ids.*columns=.*blind=True"):
        load({"item": [7]}, form(NegativeSampler([7, 8], 9, "n")))
    named = NegativeSampler([7, 8], 9, "n", columns="item")
    assert load({"item": [7]}, form(named))["n"].to_list() == [[8] * 9]
