from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from merlin.loader.plan import Deal


def batch_sizes(deal, rank):
    marks = [deal.given(rank, step) for step in range(deal.steps + 1)]
    assert marks[0] == 0
    return [stop - start for start, stop in pairwise(marks)]


@settings(max_examples=200)
@given(st.integers(0, 200), st.integers(1, 9), st.integers(1, 9))
def test_every_row_is_dealt_and_only_the_last_two_batches_are_short(rows, ranks, batch):
    deal = Deal(rows, ranks, batch, drop_last=False)
    sizes = [batch_sizes(deal, rank) for rank in range(ranks)]
    totals = [sum(each) for each in sizes]
    assert sum(totals) == rows
    assert max(totals) - min(totals) <= 1
    assert (deal.steps - 1) * ranks * batch < rows <= deal.steps * ranks * batch
    for each in sizes:
        assert set(each[: -1 if ranks == 1 else -2]) <= {batch}
        assert all(0 <= size <= batch for size in each)
    unavoidable = rows < ranks * deal.steps
    assert any(0 in each for each in sizes) == (rows < deal.steps * ranks) == unavoidable


@given(st.integers(0, 200), st.integers(1, 9), st.integers(1, 9))
def test_drop_last_gives_full_batches_and_drops_less_than_one_step(rows, ranks, batch):
    deal = Deal(rows, ranks, batch, drop_last=True)
    for rank in range(ranks):
        assert batch_sizes(deal, rank) == [batch] * deal.steps
    assert 0 <= rows - deal.steps * ranks * batch < ranks * batch
    assert rows >= deal.steps * ranks
