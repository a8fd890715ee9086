"""The PyTorch engine on gloo ranks that each have a batch of their own."""

import copy
import io

import numpy as np
import pytest

from merlin.loader.errors import UsageWarning
from merlin.loader.sharded import FTRL, SGD, Adagrad, Adam, FeatureConfig, TableConfig
from merlin.loader.sharded import ShardedEmbedding as NumpyEmbedding
from tests.sharded.cases import (
    ACTIVATIONS,
    IDS,
    VIDEO,
    assert_close,
    one_feature,
    random_lists,
    state,
    tpu_features,
    train,
)
from tests.sharded.torch_ranks import errors, in_threads

pytestmark = pytest.mark.heavy


def arrays(sharded, names=("video", "user")):
    return {name: {"weights": sharded.weights(name), **sharded.slots(name)} for name in names}


def held(sharded):
    return sharded.state_dict()["_extra_state"]["arrays"]


def step(sharded, inputs):
    sum((one**2).sum() / len(one) for one in sharded(inputs).values()).backward()
    sharded.step()


def mixed_features(sharding):
    """Tables that differ in every way, so that none can stand in for another."""
    shapes = {"a": (23, 3, "sum"), "b": (2, 1, "mean"), "c": (40, 5, "sqrtn")}
    a, b, c = (
        TableConfig(name, size, dim, combiner=combiner, sharding=sharding)
        for name, (size, dim, combiner) in shapes.items()
    )
    return [*map(FeatureConfig, "wxy", (a, b, c)), FeatureConfig("z", a, 2, keep="first")]


@pytest.mark.parametrize(
    ("sharding", "model_parallel_size", "optimizer"),
    [
        ("mod", 4, Adam(0.1)),
        ("div", 2, FTRL(0.1, l1=0.01)),
        ("table", 4, SGD(0.01)),  # Rank 3 has no table.
        ("table", 2, Adagrad(0.1)),
        ("mod", 2, Adagrad(0.1, rowwise=True, clipvalue=0.2, weight_decay=0.1)),
        ("auto", 1, SGD(0.01)),
    ],
)
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_uneven_batches_train_as_their_union_does(
    make, monkeypatch, sharding, model_parallel_size, optimizer, as_on_a_gpu
):
    if as_on_a_gpu:
        from merlin.loader.sharded.torch import requests

        monkeypatch.setattr(requests, "_update_fused", requests._update)
    rng, features = np.random.default_rng(0), mixed_features(sharding)
    whole, batches = NumpyEmbedding(features, optimizer), []
    for sizes in [(5, 5, 5, 5), (4, 0, 1, 7), (0, 0, 0, 1)]:
        ids = {f.name: random_lists(rng, sum(sizes), f.table.vocabulary_size) for f in features}
        weights = {"y": [rng.uniform(0.5, 2, len(bag)).tolist() for bag in ids["y"]]}
        expected = whole.lookup(ids, weights)
        whole.apply_gradients(ids, {name: 2 * a / 4 for name, a in expected.items()}, weights)
        batches.append((np.cumsum([0, *sizes]), ids, weights, expected))

    def run(group):
        sharded, rank = make(features, optimizer, group, model_parallel_size), group.rank()
        for bounds, *parts in batches:
            own = slice(bounds[rank], bounds[rank + 1])
            ids, weights, expected = ({name: part[name][own] for name in part} for part in parts)
            found = sharded(ids, weights)
            assert_close({name: one.detach() for name, one in found.items()}, expected)
            sum((one**2).sum() for one in found.values()).backward()
            sharded.step()
        return arrays(sharded, "abc")

    first, *others = in_threads(4, run)
    assert_close(first, arrays(whole, "abc"))
    for other in others:
        assert_close(other, first, 0)


def test_replicas_are_the_strided_ranks_and_a_rank_may_hold_nothing(make):
    def tables(group, model_parallel_size):
        sharded = make(mixed_features("table"), None, group, model_parallel_size)
        return "".join(key[0] for key in held(sharded))

    assert in_threads(4, lambda group: tables(group, 2)) == ["ac", "b", "ac", "b"]
    assert in_threads(4, lambda group: tables(group, 4)) == ["a", "b", "c", ""]


@pytest.mark.parametrize("model_parallel_size", [4, 2])
def test_a_rank_holds_its_share_of_the_bytes(make, sharding, model_parallel_size):
    tables = [TableConfig(name, 1001, 8, sharding=sharding) for name in "abcd"]
    features = [FeatureConfig(table.name, table) for table in tables]

    def size(group):
        sharded = make(features, Adam(), group, model_parallel_size)
        return sum(array.untyped_storage().nbytes() for array in held(sharded).values())

    share = 4 * 3 * 1001 * 8 * 4 / model_parallel_size
    assert in_threads(4, size) == pytest.approx([share] * 4, rel=0.01)


def test_gradients_accumulate_whichever_ranks_have_any(make, torch):
    def run(group):
        sharded, rank = make(one_feature(), SGD(3.0), group), group.rank()
        sharded({"ids": [7]})["ids"].sum().backward()
        sharded.zero_grad()
        for ids in ([[0, 1]], [[1], [rank + 4]]):
            loss = sharded({"ids": ids})["ids"].sum()
            for _ in range(rank):
                loss.backward(retain_graph=True)
        with torch.no_grad():
            assert not sharded({"ids": [2]})["ids"].requires_grad
        sharded.step()
        sharded.step()
        return sharded.weights("table")

    change = np.array([3, 6, 0, 0, 0, 1, 2, 0])[:, None]
    assert_close(in_threads(3, run), [VIDEO - change] * 3)


def test_a_bad_batch_on_one_rank_raises_on_all_and_the_job_can_go_on(make):
    ranks = in_threads(4, lambda group: make(tpu_features(), SGD(), group, 2))
    bad = IDS | {"friends": [16, 0, 0, 0]}
    raised = errors(4, lambda group: ranks[group.rank()](bad if group.rank() == 3 else IDS))
    assert raised[3].startswith("ValueError: Feature 'friends'")
    assert raised[:3] == [f"RuntimeError: Rank 3 failed in a lookup. {raised[3]}"] * 3
    for found in in_threads(4, lambda group: ranks[group.rank()](IDS)):
        assert_close({name: one.detach() for name, one in found.items()}, ACTIVATIONS)


@pytest.mark.parametrize("method", ["weights", "slots"])
def test_a_bad_table_name_on_one_rank_raises_on_all(make, method):
    ranks = in_threads(2, lambda group: make(one_feature(), Adam(), group))
    names = "table", "tabel"
    raised = errors(2, lambda group: getattr(ranks[group.rank()], method)(names[group.rank()]))
    assert raised[0].startswith(f"RuntimeError: Rank 1 failed in reading the {method} of")
    assert raised[0].endswith(raised[1])
    assert_close(in_threads(2, lambda group: ranks[group.rank()].weights("table"))[0], VIDEO, 0)


def test_a_bad_rate_on_one_rank_changes_no_rank(make):
    rates = [lambda step: 0.1, lambda step: float("nan")]
    ranks = in_threads(2, lambda group: make(one_feature(), SGD(rates[group.rank()]), group))
    raised = errors(2, lambda group: step(ranks[group.rank()], {"ids": [0, 1]}))
    assert all("learning_rate" in text for text in raised)
    assert_close(in_threads(2, lambda group: ranks[group.rank()].weights("table"))[0], VIDEO, 0)


def test_a_save_on_rank_0_alone_is_an_error_on_all(make, tmp_path):
    def run(group):
        sharded = make(tpu_features(), None, group)
        sharded(IDS) if group.rank() else sharded.save(tmp_path)

    first, second = errors(2, run)
    assert "Rank 0 is in save while rank 1 is in a lookup" in first
    assert "Rank 1 is in a lookup while rank 0 is in save" in second


def test_ranks_with_different_learning_rates_are_refused(make):
    found = errors(2, lambda group: make(one_feature(), SGD(0.1 + group.rank()), group))
    assert all("the same optimizer" in error for error in found)


def test_frozen_tables_take_no_gradient_until_they_are_thawed(make):
    sharded = make(one_feature(), SGD(1.0))
    assert not sharded.requires_grad_(False)({"ids": [1]})["ids"].requires_grad
    sharded.requires_grad_()({"ids": [1]})["ids"].sum().backward()
    sharded.step()
    assert_close(sharded.weights("table")[1], VIDEO[1] - 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda rank: (one_feature(), 3), "must divide the number of ranks, 2"),
        (lambda rank: (one_feature(), rank + 1), "different tables"),
        (lambda rank: (one_feature(VIDEO[:, rank:]), 2), "different tables"),
        (lambda rank: (one_feature(VIDEO + rank), 1), "initial values differ"),
        (lambda rank: (one_feature() * (rank + 1), 2), "Two features"),
    ],
)
def test_ranks_that_disagree_or_fail_are_refused_together(make, arguments, message):
    def run(group):
        features, model_parallel_size = arguments(group.rank())
        make(features, None, group, model_parallel_size)

    assert all(message in text for text in errors(2, run))


def test_replicated_ranks_write_each_row_once_and_any_layout_goes_on(make, tmp_path):
    whole = NumpyEmbedding(tpu_features(), Adam(0.1))

    def start(group):
        sharded = make(tpu_features("mod"), Adam(0.1), group, 2)
        step(sharded, IDS)
        sharded.save(tmp_path)

    def go_on(group):
        sharded = make(tpu_features("div"), Adam(0.1), group)
        sharded.load(tmp_path)
        step(sharded, IDS)
        sharded.save(tmp_path)

    in_threads(4, start)
    assert len(list(tmp_path.glob("save-0/*.npy"))) == 2 * 3 * 2  # Tables, arrays and shards.
    in_threads(3, go_on)
    for _ in range(2):
        train(whole, IDS)
    restored = NumpyEmbedding(tpu_features(), Adam(0.1), 2)
    restored.load(tmp_path)
    assert_close(state(restored), state(whole))


@pytest.mark.parametrize("method", ["save", "load"])
def test_a_folder_that_one_rank_cannot_see_fails_on_all_and_loses_nothing(make, tmp_path, method):
    saved = NumpyEmbedding(one_feature(VIDEO + 1))
    saved.save(tmp_path)
    ranks = in_threads(2, lambda group: make(one_feature(), None, group))
    folders = tmp_path, tmp_path / "elsewhere"
    raised = errors(2, lambda group: getattr(ranks[group.rank()], method)(folders[group.rank()]))
    assert raised[0].startswith(f"RuntimeError: Rank 1 failed in {method}. FileNotFoundError")
    assert_close(in_threads(2, lambda group: ranks[group.rank()].weights("table"))[0], VIDEO, 0)
    saved.load(tmp_path)
    assert_close(saved.weights("table"), VIDEO + 1, 0)


def test_a_state_dict_restores_a_rank_and_refuses_anothers_rows(make, torch):
    model, file = torch.nn.Sequential(make(tpu_features(), Adam(0.1))), io.BytesIO()
    step(model[0], IDS)
    torch.save(model.state_dict(), file)
    restored = torch.nn.Sequential(make(tpu_features(), Adam(0.1)))
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for one in (restored, copy.deepcopy(model)):
        assert one[0].steps == 1
        assert_close(arrays(one[0]), arrays(model[0]), 0)

    first, second = in_threads(2, lambda group: make(tpu_features(), None, group))
    with pytest.raises(ValueError, match="one rank's rows"):
        second.load_state_dict(first.state_dict())


def test_tables_follow_the_module_to_a_device_but_stay_float32(make, torch):
    with pytest.warns(UsageWarning):
        model = torch.nn.Sequential(make(one_feature(), Adagrad(0.1))).to(torch.bfloat16)
    with torch.autocast("cpu"):
        step(model[0], {"ids": [[0, 1]]})
        assert model({"ids": [2]})["ids"].dtype == torch.float32
    # The meta device stands in for a GPU: a tensor left on the CPU would be an error there too.
    assert model.to("meta")({"ids": [[0, 1], [2]]})["ids"].is_meta
    assert [array.is_meta for array in held(model[0]).values()] == [True, True]


def test_a_step_needs_an_optimizer(make):
    with pytest.raises(ValueError, match="No table has an optimizer"):
        make(one_feature()).step()


def test_ranks_at_different_steps_are_an_error_on_all(make):
    def run(group):
        sharded = make(one_feature(), SGD(), group)
        sharded.steps = 0 if group.rank() else 7  # As if rank 0 alone had been restored.
        step(sharded, {"ids": [0, 1]})

    first, second = errors(2, run)
    assert "Rank 0 is in step 7 while rank 1 is in step 0" in first
    assert "Rank 1 is in step 0 while rank 0 is in step 7" in second
