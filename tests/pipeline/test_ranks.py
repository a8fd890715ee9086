import pytest
from hypothesis import given
from hypothesis import strategies as st

from merlin.loader import Dataset, LoaderBase
from tests.pipeline.support import ROW_BYTES, batches, flat, grouped, on_ranks, reads, write_files


@pytest.mark.parametrize("shuffle", [False, True])
def test_unequal_files_give_equal_steps(tmp_path, shuffle):
    dataset = Dataset(write_files(tmp_path, [[9], [10], [11], [12]]))
    epochs = [batches(each) for each in on_ranks(dataset, 4, 2, shuffle=shuffle, drop_last=True)]
    assert [list(map(len, epoch)) for epoch in epochs] == [[2] * 5] * 4
    assert len(set(flat(flat(epochs)))) == 40


def test_one_row_group_is_shared_among_ranks(tmp_path):
    loaders = on_ranks(Dataset(write_files(tmp_path, [[8]])), 4, 2)
    assert list(map(batches, loaders)) == [[[0, 1]], [[2, 3]], [[4, 5]], [[6, 7]]]


@pytest.mark.parametrize(("rows", "ranks", "batch"), [(5, 2, 2), (5, 2, 1), (2, 3, 4)])
def test_pad_last_fills_every_batch_and_masks_each_row_once(rows, ranks, batch):
    loaders = on_ranks(grouped([rows]), ranks, batch, shuffle=True, pad_last=True)
    assert sorted(flat(flat(map(batches, loaders)))) == list(range(rows))
    for loader in loaders:
        assert [features.num_rows for features, _ in loader] == [batch] * len(loaders[0])


@pytest.mark.parametrize(("rows", "ranks", "batch"), [(5, 2, 1), (2, 3, 4)])
def test_an_empty_batch_is_refused_on_every_rank(rows, ranks, batch):
    for rank in range(ranks):
        with pytest.raises(ValueError, match="Pass pad_last=True"):
            LoaderBase(grouped([rows]), batch, global_size=ranks, global_rank=rank)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=9), st.integers(1, 5), st.booleans())
def test_each_rank_decodes_only_its_share(groups, ranks, shuffle):
    dataset = grouped(groups)
    options = {"shuffle": shuffle, "pad_last": True, "buffer_size": 40 * ROW_BYTES}
    epochs = list(map(batches, on_ranks(dataset, ranks, 7, **options)))
    assert sorted(flat(flat(epochs))) == list(range(sum(groups)))
    runs = LoaderBase(dataset, 7, **options)._runtime.config.plan.runs
    assert len(reads(dataset)) <= len(runs) + ranks - 1


def test_drop_last_drops_other_rows_in_each_shuffled_epoch():
    loaders = on_ranks(grouped([20, 13, 20]), 2, 8, shuffle=True, drop_last=True)
    kept = [frozenset(flat(flat(map(batches, loaders)))) for _ in range(3)]
    assert list(map(len, set(kept))) == [48] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_size": 2}, "needs a global_rank"),
        ({"global_size": 2, "global_rank": 2}, "must be below global_size"),
        ({"global_rank": 1}, "must be below global_size"),
        ({"global_size": 0}, "at least 1"),
    ],
)
def test_ranks_that_make_no_sense_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        LoaderBase(grouped([9]), 2, **options)
