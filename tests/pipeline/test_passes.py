"""How many steps there are, and where each pass begins and ends."""

import pickle

import pytest

from merlin.loader import Dataset, LoaderBase
from tests.pipeline.support import batches, flat, grouped, ids, numbered, write_files


def shuffled(**options):
    return LoaderBase(grouped([5, 6]), 4, shuffle=True, **options)


@pytest.fixture(scope="module")
def epochs():
    loader = shuffled()
    return [batches(loader) for _ in range(4)]


def test_batches_are_full_across_groups_and_windows(tmp_path):
    dataset = Dataset(write_files(tmp_path, [[7, 1, 13, 2]]))
    for seed in range(10):
        epoch = batches(LoaderBase(dataset, 4, shuffle=True, seed=seed, buffer_size=1))
        assert list(map(len, epoch)) == [4, 4, 4, 4, 4, 3]
        assert sorted(flat(epoch)) == list(range(23))


@pytest.mark.parametrize("layout", [[[], [9]], [[9], [0]], [[8], [1]], [[0]], [[3]]])
@pytest.mark.parametrize("shuffle", [False, True])
def test_len_is_exact_with_empty_and_short_files(tmp_path, layout, shuffle):
    dataset, rows = Dataset(write_files(tmp_path, layout)), sum(flat(layout))
    whole, dropping = (
        LoaderBase(dataset, 4, shuffle),
        LoaderBase(dataset, 2, shuffle, drop_last=True),
    )
    assert len(whole) == len(batches(whole)) == -(-rows // 4)
    assert len(dropping) == len(batches(dropping)) == rows // 2


@pytest.mark.parametrize(("ranks", "batch_size"), [(1, 100), (2, 7)])
def test_drop_last_may_not_drop_every_row(ranks, batch_size):
    with pytest.raises(ValueError, match=r"drop all 12 rows.*smaller batch_size"):
        LoaderBase(numbered(12), batch_size, global_size=ranks, global_rank=0, drop_last=True)


def test_an_empty_table_has_no_steps():
    loader = LoaderBase(numbered(0), 4, shuffle=True)
    assert (len(loader), list(loader), list(loader.epochs(3)), next(loader, None)) == (
        (0, [], [], None)
    )
    with pytest.raises(ValueError, match="no batch to peek at"):
        loader.peek()


def test_len_and_peek_inside_a_loop_have_no_effect(epochs):
    loader, seen, peeked = shuffled(), [], []
    for step in loader:
        assert len(loader) == 3
        seen.append(ids(step))
        peeked.append(ids(loader.peek()))
    assert seen == epochs[0]
    assert peeked == [*epochs[0][1:], epochs[1][0]]
    assert batches(loader) == epochs[1]


def test_a_loop_after_a_break_is_the_whole_next_epoch(epochs):
    loader = shuffled()
    assert batches(loader, 1) == epochs[0][:1]
    assert batches(loader) == epochs[1]


def test_a_pass_that_handed_over_nothing_uses_up_no_epoch(epochs):
    loader = shuffled()
    iter(loader)
    loader.peek()
    assert batches(loader) == epochs[0]


def test_next_ends_each_epoch_once_even_after_a_peek(epochs):
    loader = shuffled()
    assert [ids(next(loader)) for _ in range(3)] == epochs[0]
    assert ids(loader.peek()) == epochs[1][0]
    assert next(loader, None) is None
    assert ids(next(loader)) == epochs[1][0]


def test_next_starts_over_after_a_finished_loop_or_set_epoch(epochs):
    loader = shuffled()
    batches(loader)
    assert [ids(next(loader)) for _ in range(3)] == epochs[1]
    loader.set_epoch(2)
    assert ids(next(loader)) == epochs[2][0]


def test_set_epoch_repeats_or_skips_epochs(epochs):
    loader = shuffled()
    for epoch, steps in [(2, None), (2, 1), (2, None), (0, None)]:
        loader.set_epoch(epoch)
        assert batches(loader, steps) == epochs[epoch][:steps]


def test_several_epochs_in_one_pass_move_the_loader_on(epochs):
    loader = shuffled()
    assert len(loader.epochs(3)) == 9
    assert batches(loader.epochs(3)) == flat(epochs[:3])
    assert (loader.epoch, len(loader), batches(loader)) == (3, 3, epochs[3])


@pytest.mark.parametrize(
    "disturb",
    [
        list,
        lambda loader: next(iter(loader)),
        lambda loader: list(loader.epochs(1)),
        lambda loader: loader.set_epoch(0),
        lambda loader: loader.load_state_dict(loader.state_dict()),
    ],
)
def test_a_loop_raises_once_its_loader_was_iterated_again_or_moved(disturb):
    loader = shuffled()
    outer = iter(loader)
    next(outer)
    disturb(loader)
    with pytest.raises(RuntimeError, match="make two loaders"):
        next(outer)


def test_a_loader_cannot_be_zipped_with_itself():
    loader = shuffled()
    with pytest.raises(RuntimeError, match="make two loaders"):
        list(zip(loader, loader, strict=False))


def test_a_loop_that_was_stopped_or_has_had_its_last_batch_just_ends(epochs):
    loader = shuffled()
    for steps, leave in [(1, loader.stop), (3, lambda: None)]:
        outer = iter(loader)
        batches(outer, steps)
        leave()
        batches(loader)
        assert list(outer) == []


def test_a_view_shares_only_the_position():
    def make():
        rows = {"id": range(40), "wide": [[0.5] * 9] * 40, "label": [1] * 40}
        return LoaderBase(Dataset(rows, targets="label"), 4, shuffle=True, buffer_size=1000)

    loader, reference = make(), make()
    view = loader.epochs(1)
    view.input_schema = view.input_schema.select_by_name(["id"])
    for each, names in [(loader, ["id", "wide"]), (view, ["id"]), (loader, ["id", "wide"])]:
        features, label = step = next(each)
        assert (list(features), label is None) == (names, each is view)
        assert ids(step) == ids(next(reference))
    assert view.state_dict() == loader.state_dict() == reference.state_dict()


def test_a_map_function_may_stop_the_loader(epochs):
    loader = shuffled()
    loader.map(lambda *step: loader.stop() or step)
    assert batches(loader) == epochs[0][:1]


def test_a_pickled_copy_goes_on_as_the_loader_does():
    loader = LoaderBase(numbered(11), 4, shuffle=True)
    next(loader)
    copy = pickle.loads(pickle.dumps(loader))
    assert copy.state_dict() == loader.state_dict()
    assert batches(copy) == batches(loader)
