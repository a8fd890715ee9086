import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from merlin.loader import Batch
from merlin.loader.ops import NegativeSampler
from merlin.loader.ops.negative_sampler import _alias_table
from tests.graph.running import load, make_loader, steps_of, with_nulls

ROWS = {"item": np.arange(12)}


def negatives(loader):
    return [features["negatives"].to_list() for features, _ in steps_of(loader)]


@pytest.mark.parametrize(
    ("weights", "shares"), [(None, [0.25] * 4), ([1, 0, 6, 3], [0.1, 0, 0.6, 0.3])]
)
def test_ids_are_drawn_in_proportion(weights, shares):
    ids = np.array([40, 10, 30, 20], "int32")
    result = load(ROWS, [NegativeSampler(ids, 2000, "negatives", weights)])["negatives"]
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
    sampler = [NegativeSampler(np.arange(10**6), 2, "negatives")]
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


def test_a_row_with_nothing_to_draw_is_an_error_and_not_a_hang():
    with pytest.raises(ValueError, match="own ids are all"):
        load({"item": [1]}, [NegativeSampler([1, 2], 1, "n", [1, 0], columns="item")])


def test_the_rows_of_pad_last_get_no_negatives():
    result = load({"item": [1]}, [NegativeSampler([5], 2, "n")], batch_size=2, pad_last=True)
    assert with_nulls(result["n"]) == [[5, 5], [None, None]]


@pytest.mark.parametrize("weights", [[1], [0, 0], [2, -1], [1, np.nan], ["a", "b"]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weights must be 2"):
        NegativeSampler([1, 2], 1, "n", weights)


@pytest.mark.parametrize("ids", [[], [0.5], [1, None], [[1]]])
def test_bad_ids_are_refused(ids):
    with pytest.raises(ValueError, match="ids must be"):
        NegativeSampler(ids, 1, "n")
