import numpy as np
import pytest

from merlin.loader.plan import Plan, Run, derive_key

MILLION = 2**20


def worst_error(plan):
    """Of a window's label rate, on rows that are sorted by label, at the worst of many rates."""
    firsts, rates = np.cumsum([0, *plan.group_rows]), np.linspace(0.05, 0.95, 19)[:, None]
    errors = []
    for epoch in range(20):
        for window in plan.windows(plan.share(derive_key(epoch), [], 1, 4096, 0).pieces):
            runs = [plan.runs[piece.run] for piece in window]
            starts, sizes = np.array([[firsts[one.group] + one.start, one.rows] for one in runs]).T
            positives = np.clip(rates * firsts[-1] - starts, 0, sizes).sum(axis=1)
            errors.append(positives / sizes.sum() - rates[:, 0])
    return np.sqrt(np.mean(np.square(errors), axis=0)).max()


@pytest.mark.parametrize(
    "groups",
    [
        *([MILLION // part] * 8 * part for part in (1, 4, 10, 12, 16)),
        [8 * MILLION],
        [1_400_000],
        [5 * MILLION, *[20_000] * 200],
        [MILLION, 0, 3, MILLION, 400_000] * 3,
    ],
    ids=len,
)
def test_sorted_rows_are_mixed_in_any_layout(groups):
    plan = Plan(groups, True, False, 1_300_000)
    assert worst_error(plan) < 0.05
    assert sum(run.rows for run in plan.runs) == sum(groups)


@pytest.mark.parametrize(
    "plan",
    [
        Plan([100] * 100, True, False, 1_500),
        Plan([500, 500], True, False, 1_000),
        Plan([500] * 40, True, False, 100, parts_per_chunk=16),
        Plan([500, 500], False, False, 100),
        Plan([500, 500], True, False, 100, cuts_groups=False),
    ],
)
def test_groups_stay_whole_where_that_mixes_as_well_or_must_be(plan):
    assert plan.runs == [Run(group, 0, rows) for group, rows in enumerate(plan.group_rows)]


def test_the_bounds_of_runs_never_change():
    runs = Plan([7, 0, 20, 3, 130], True, False, 100).runs
    assert runs[:4] == [(0, 0, 3), (0, 3, 7), (1, 0, 0), (2, 0, 5)]
    assert (len(runs), runs[-1]) == (34, (4, 125, 130))
