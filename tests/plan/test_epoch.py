import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from merlin.loader.kernels.mixing import mix_places
from merlin.loader.plan import Plan, Stage

plans = st.builds(
    Plan,
    group_rows=st.lists(st.integers(0, 30), max_size=12),
    shuffle=st.booleans(),
    drop_last=st.booleans(),
    window_rows=st.integers(1, 120),
    parts_per_chunk=st.integers(1, 3),
    cuts_groups=st.booleans(),
)
keys = st.integers(0, 2**64 - 1)
topologies = st.tuples(st.integers(1, 5), st.integers(1, 8))


def all_rows(plan):
    return [(group, row) for group, rows in enumerate(plan.group_rows) for row in range(rows)]


def delivered(plan, share):
    """A rank's rows in the order in which the mixing kernel gives them out."""
    order, deal = [], share.deal
    for window in plan.windows(share.pieces):
        pieces = [(plan.runs[run], range(start, stop)) for run, start, stop in window]
        rows = [(run.group, run.start + row) for run, span in pieces for row in span]
        if plan.shuffle:
            sizes = [piece.rows for piece in window]
            blocks = deal.batch_size, share.given(deal.steps - 1), plan.block_rows
            places = mix_places(sizes, len(order), *blocks)
            rows = [rows[index] for index in np.argsort(places)]
        order += rows
    return order


@settings(max_examples=80)
@given(plans, keys, topologies)
def test_ranks_share_the_rows_and_read_few_runs_twice(plan, key, topology):
    ranks, batch = topology
    shares = [plan.share(key, (), ranks, batch, rank) for rank in range(ranks)]
    rows = [row for share in shares for row in delivered(plan, share)]
    whole = all_rows(plan)
    assert len({share.deal.steps for share in shares}) == 1
    assert len(rows) == len(set(rows))
    assert set(rows) <= set(whole)
    assert len(whole) - len(rows) == (len(whole) % (ranks * batch) if plan.drop_last else 0)
    runs = np.count_nonzero([run.rows for run in plan.runs])
    assert sum(len(share.pieces) for share in shares) <= runs + ranks - 1
    if not plan.shuffle:
        assert rows == whole[: len(rows)]


@settings(max_examples=120)
@given(plans, keys, st.lists(topologies, min_size=2, max_size=5), st.data())
def test_any_chain_of_resizes_gives_each_row_once(plan, key, chain, data):
    stages, seen = [], []
    for index, (ranks, batch) in enumerate(chain):
        shares = [plan.share(key, stages, ranks, batch, rank) for rank in range(ranks)]
        steps = shares[0].deal.steps
        steps = steps if index == len(chain) - 1 else data.draw(st.integers(0, steps))
        for share in shares:
            seen += delivered(plan, share)[: share.given(steps)]
        stages.append(Stage(ranks, batch, steps))
    whole = all_rows(plan)
    assert len(seen) == len(set(seen))
    assert set(seen) <= set(whole)
    assert len(whole) - len(seen) < (ranks * batch if plan.drop_last else 1)


def test_nothing_in_the_plan_grows_with_the_rows():
    plan = Plan([10**15] * 7, shuffle=True, drop_last=False, window_rows=3 * 10**15)
    shares = [plan.share(1, [Stage(3, 1000, 10**11)], 2, 7, rank) for rank in range(2)]
    left = sum(piece.rows for share in shares for piece in share.pieces)
    assert left == 7 * 10**15 - 3 * 1000 * 10**11


def test_runs_end_where_pages_do_unless_they_would_be_uneven():
    def cuts(group_rows, window_rows):
        plan = Plan([group_rows] * 32, True, False, window_rows)
        return [(run.start, run.stop) for run in plan.runs if run.group == 0]

    assert cuts(125_000, 1_400_000) == [(0, 60_000), (60_000, 125_000)]
    assert cuts(25_000, 280_000) == [(0, 12_500), (12_500, 25_000)]


def test_groups_that_are_samples_of_a_log_are_cut_only_if_a_window_has_very_few():
    def run_rows(window_rows, **options):
        return Plan([1000] * 100, True, False, window_rows, **options).run_rows

    assert run_rows(10_000) == 625
    assert run_rows(10_000, groups_are_samples=True) is None
    assert run_rows(4000, groups_are_samples=True) == 250
