"""How all four loaders iterate."""

import gc
import json
import pickle
import threading
import weakref
from itertools import islice

import pytest

from merlin.loader import Dataset, LoaderBase, Tags
from tests.loaders.data import ROWS, column_rows, host, ids, ids_by_step, table

ALL = list(range(ROWS))


def test_unshuffled_rows_come_in_order_and_only_the_last_batch_is_short(make, data):
    loader = make(data, 4)
    assert ids_by_step(loader) == [ALL[start : start + 4] for start in range(0, ROWS, 4)]
    assert len(loader) == 6


def test_each_shuffled_epoch_has_every_row_once_in_a_new_order(make, data):
    loader = make(data, 4, shuffle=True)
    epochs = [ids(loader) for _ in range(3)]
    assert [sorted(epoch) for epoch in epochs] == [ALL] * 3
    assert len({tuple(epoch) for epoch in [ALL, *epochs]}) == 4
    assert loader.epoch == 3


def test_shuffling_keeps_rows_together(make, data):
    for features, label in make(data, 4, shuffle=True):
        rows = column_rows(features, "id")
        assert column_rows(features, "price") == [row / 2 for row in rows]
        assert column_rows(features, "history") == [[row] * (row % 4) for row in rows]
        assert host(label).tolist() == [row % 2 for row in rows]


@pytest.mark.parametrize("lists", ["flat", "columns", "native"])
@pytest.mark.parametrize("pad_last", [False, True])
def test_a_budget_of_tokens_gives_batches_of_their_own_sizes(make, data, lists, pad_last):
    options = {"shuffle": True, "max_tokens": {"history": 7}, "pad_last": pad_last}
    loader, seen = make(data, 8, lists=lists, **options), []
    for features, label in loader:
        real = sum(column_rows(features, "__mask__")) if pad_last else len(label)
        seen += (rows := column_rows(features, "id")[:real])
        histories = column_rows(features, "history")
        assert histories[:real] == [[row] * (row % 4) for row in rows]
        assert host(label).tolist()[:real] == [row % 2 for row in rows]
        if pad_last:
            assert (len(histories), sum(map(len, histories))) == (8, 7)
    assert (sorted(seen), len(loader)) == (ALL, 5)


def test_the_order_depends_on_the_seed_but_not_on_framework_or_threads(make, data):
    expected = ids(LoaderBase(data, 4, shuffle=True, seed=5, num_threads=1))
    assert ids(make(data, 4, shuffle=True, seed=5, num_threads=3)) == expected
    assert ids(make(data, 4, shuffle=True, seed=6)) != expected


def test_seed_fn_is_called_once_an_epoch(make, data):
    calls = []
    loader = make(data, 4, True, lambda: calls.append(None) or 7)
    for _ in range(2):
        loader.peek()
        assert sorted(ids(loader)) == ALL
    assert len(calls) == 2


def test_drop_last_drops_other_rows_each_epoch(make, data):
    loader = make(data, 5, shuffle=True, drop_last=True)
    epochs = [frozenset(ids(loader)) for _ in range(4)]
    assert (len(loader), {len(epoch) for epoch in epochs}) == (4, {20})
    assert len(set(epochs)) > 1


def test_pad_last_fills_the_batch_and_masks_the_filling(make, data):
    loader = make(data, 5, pad_last=True)
    steps = list(loader)
    masks = [host(features["__mask__"]).tolist() for features, _ in steps]
    assert masks == [[True] * 5] * 4 + [[True] * 3 + [False] * 2]
    assert ids(steps)[:ROWS] == ALL
    assert column_rows(steps[-1][0], "history")[3:] == [[], []]
    assert host(steps[-1][1]).shape == (5,)
    assert "__mask__" in loader.output_schema


def test_no_rows_make_no_steps(make):
    loader = make(table(0), 4)
    assert (len(loader), list(loader)) == (0, [])


def test_next_works_cold_and_starts_over_after_the_end(make, data):
    loader = make(data, 12)
    assert ids([next(loader), next(loader)]) == ALL
    with pytest.raises(StopIteration):
        next(loader)
    assert ids([next(loader)]) == ALL[:12]


def test_peek_and_len_leave_the_position(make, data):
    loader, rows = make(data, 4, shuffle=True), []
    peeked = ids([loader.peek()])
    for step in loader:
        assert len(loader) == 6
        rows += ids([step])
    assert rows[:4] == peeked
    assert rows == ids(make(data, 4, shuffle=True))


def test_a_loop_after_a_break_is_the_whole_next_epoch(make, data):
    loader, reference = (make(data, 4, shuffle=True) for _ in range(2))
    next(iter(loader))
    reference.set_epoch(1)
    assert ids(loader) == ids(reference)


def test_epochs_joins_whole_epochs(make, data):
    reference = make(data, 4, shuffle=True)
    joined = make(data, 4, shuffle=True).epochs(2)
    assert len(joined) == 12
    assert ids_by_step(joined) == ids_by_step(reference) + ids_by_step(reference)


def test_maps_run_in_order_on_the_callers_thread(make, data):
    loader = make(data, 12)
    assert loader.map(lambda features, label: (host(features["id"]), label)) is loader
    loader.map(lambda rows, _: (int(rows.sum()), threading.get_ident()))
    assert list(loader) == [(66, threading.get_ident()), (187, threading.get_ident())]


@pytest.mark.parametrize("steps", [0, 2, 6])
def test_a_restored_loader_goes_on_as_the_first_would(make, data, steps):
    reference, first, second = (make(data, 4, shuffle=True) for _ in range(3))
    seen = ids(islice(first, steps))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    for epoch in range(second.epoch, 2):
        second.set_epoch(epoch)
        seen += ids(second)
    assert seen == ids(reference.epochs(2))


def test_a_loader_pickles_in_the_middle_of_a_pass(make, data):
    loader, reference = (make(data, 4, shuffle=True, lists="columns") for _ in range(2))
    next(loader)
    copy = pickle.loads(pickle.dumps(loader))
    assert copy.state_dict() == loader.state_dict()
    reference.set_epoch(1)
    assert type(copy) is make
    assert ids(copy) == ids(reference)
    loader.stop()


def test_assigning_the_input_schema_chooses_columns_and_targets(make, data):
    loader = make(data, 4)
    schema = loader.input_schema.select_by_name(["id", "price"])
    schema["price"] = schema["price"].with_tags(Tags.TARGET)
    loader.input_schema = schema
    features, target = loader.peek()
    assert (list(features), host(target).tolist()) == (["id"], [0, 0.5, 1, 1.5])
    assert loader.output_schema.column_names == ["id", "price"]


def test_stats_count_what_was_handed_over(make, data):
    with make(data, 4) as loader:
        loader.peek()
        next(loader), next(loader)
    assert (loader.stats()["rows"], loader.stats()["batches"]) == (8, 2)


def test_an_operators_error_reaches_the_caller_after_the_good_batches(make):
    def explode(batch):
        if 2222 in batch["id"].values:
            raise ZeroDivisionError
        return batch

    seen = []
    with pytest.raises(ZeroDivisionError) as caught:
        seen.extend(make(table(3000), 100, transforms=[explode]))
    assert ids(seen) == list(range(2200))
    assert "explode" in " ".join(caught.value.__notes__)


@pytest.mark.parametrize("how", ["stop", "with", "drop iterator", "drop loader"])
def test_threads_end_without_the_cycle_collector(make, how):
    loader = make(Dataset(table(2000)).repartition(20), 4)
    before = set(threading.enumerate())
    gc.disable()
    try:
        steps = iter(loader) if how == "drop iterator" else loader
        next(steps)
        started = set(threading.enumerate()) - before
        del steps
        if how == "stop":
            loader.stop()
        elif how == "with":
            with loader:
                pass
        elif how == "drop loader":
            reference = weakref.ref(loader)
            del loader
            assert reference() is None
        for thread in started:
            thread.join(10)
    finally:
        gc.enable()
    assert started
    assert not any(thread.is_alive() for thread in started)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 10**30}, "batch_size must be at most"),
        ({"num_threads": 10**9}, "num_threads must be at most"),
        ({"lists": "ragged"}, "lists"),
        ({"drop_last": True, "pad_last": True}, "only one"),
        ({"device": "abacus"}, "abacus"),
    ],
)
def test_bad_arguments_are_refused_when_the_loader_is_built(make, data, arguments, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        make(data, **{"batch_size": 4} | arguments)


def test_device_may_name_the_cpu(make, data):
    assert ids(make(data, 4, device="cpu")) == ALL
