"""The operators that learn moments and quantiles."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, Workflow, ops
from merlin.loader.ops import summaries
from tests.graph.running import assert_same, load, with_nulls

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "price": np.where(RNG.random(1000) < 0.1, np.nan, RNG.lognormal(size=1000)),
        "small": RNG.normal(size=1000).astype("float32"),
        "time": 1_700_000_000_000 + RNG.integers(1000, size=1000),
    }
)
NAMES = list(FRAME)
LEARNERS = [ops.Normalize(), ops.NormalizeMinMax(), ops.FillMedian(), ops.Bucketize(quantiles=7)]


def in_groups(data, path, rows):
    pq.write_table(pa.table(data), path, row_group_size=rows)
    return Dataset(path)


def fitted(operator, data):
    dataset = data if isinstance(data, Dataset) else Dataset(pa.table(data))
    return Workflow(dataset.schema.column_names >> operator).fit(dataset)


def as_frame(workflow, data):
    return pd.DataFrame({name: each.values for name, each in load(data, workflow).items()})


def test_scores_are_those_of_pandas(tmp_path):
    dataset = in_groups(FRAME, tmp_path / "a.parquet", 70)
    result = as_frame(fitted(ops.Normalize(out_dtype="float64"), dataset), dataset)
    exact = FRAME.astype(float)
    exact["time"] -= 1_700_000_000_000
    pd.testing.assert_frame_equal(result, (exact - exact.mean()) / exact.std(), atol=1e-5)


def test_ranges_and_buckets_are_those_of_scikit_learn(tmp_path):
    preprocessing = pytest.importorskip("sklearn.preprocessing")
    frame = FRAME.dropna()
    dataset = in_groups({name: frame[name].values for name in NAMES}, tmp_path / "a.parquet", 70)
    shares = as_frame(fitted(ops.NormalizeMinMax(), dataset), dataset)
    np.testing.assert_allclose(shares, preprocessing.minmax_scale(frame), atol=1e-6)
    assert (shares.min() == 0).all()
    assert (shares.max() == 1).all()
    theirs = preprocessing.KBinsDiscretizer(
        8, encode="ordinal", subsample=None, quantile_method="linear"
    )
    buckets = as_frame(fitted(ops.Bucketize(quantiles=8), dataset), dataset)
    np.testing.assert_array_equal(buckets, theirs.fit_transform(frame))


def test_the_median_is_that_of_pandas():
    result = as_frame(fitted(ops.FillMedian(), FRAME), FRAME)
    pd.testing.assert_frame_equal(result, FRAME.fillna(FRAME.median()))


@pytest.mark.parametrize(("out_dtype", "filled"), [(None, 4), ("float32", 3.5)])
def test_integers_get_a_rounded_median_unless_they_become_floats(out_dtype, filled):
    data = {"x": [1, None, 3, 4, 90]}
    result = load(data, fitted(ops.FillMedian(out_dtype=out_dtype), data))["x"]
    assert (with_nulls(result), result.dtype) == ([1, filled, 3, 4, 90], out_dtype or "int64")


@pytest.mark.parametrize("operator", LEARNERS[:2], ids=repr)
@pytest.mark.parametrize("rows", [1, 333])
def test_a_constant_column_gives_0(operator, rows, tmp_path):
    data = {"a": np.full(rows, 0.1), "b": np.full(rows, 0.1, "float32"), "c": [2**60 + 1] * rows}
    workflow = fitted(operator, in_groups(data, tmp_path / "a.parquet", 50))
    assert not as_frame(workflow, data).values.any()


@pytest.mark.parametrize("operator", LEARNERS[:2], ids=repr)
@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_a_spread_that_is_only_rounding_is_not_scaled_up(operator, kind):
    rounded = np.array([0.3, np.nextafter(kind(0.3), kind(1)), 0.3], kind)
    workflow = fitted(operator, {"rounded": rounded, "tiny": np.array([0, 1e-12, 2e-12], kind)})
    result = workflow.transform({"rounded": 0.4, "tiny": 2e-12})
    assert [*result["rounded"], *result["tiny"]] == pytest.approx([0.1, 1], rel=1e-5)


def test_a_list_has_one_mean_without_its_padding_and_each_place_of_a_vector_has_its_own():
    data = {"seen": [[1.0], [3.0, None], [5.0]], "a": [1, 2, 3], "b": [30, 20, 10]}
    graph = (["seen"] >> ops.Padding(2)) + (["a", "b"] >> ops.Stack("both")) >> ops.Normalize()
    result = load(data, Workflow(graph).fit(Dataset(data)))
    assert with_nulls(result["seen"]) == [[-1, None], [0, None], [1, None]]
    assert result["both"].to_list() == [[-1, 1], [0, 0], [1, -1]]


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, size: rng.choice([-1, 1], size) * 10 ** rng.uniform(-9, 9, size),
        lambda rng, size: 1.7e9 + rng.random(size) * 1e5,
    ],
    ids=["wide", "narrow"],
)
def test_quantiles_of_many_values_keep_their_error_and_ignore_the_layout(draw, tmp_path):
    values = draw(np.random.default_rng(1), 300_000)
    found = []
    for ordered, rows in (values, 300_000), (np.sort(values), 70_001), (values[::-1], 40_000):
        dataset = in_groups({"x": ordered}, tmp_path / f"{rows}.parquet", rows)
        median = fitted(ops.FillMedian(), dataset).transform({"x": [None]})["x"].to_list()
        buckets = fitted(ops.Bucketize(quantiles=10), dataset).transform({"x": values})["x"].values
        found.append((median, np.bincount(buckets).tolist()))
    assert found[0] == found[1] == found[2]
    assert found[0][0] == pytest.approx([np.median(values)], rel=1e-3, abs=2e-9)
    assert found[0][1] == pytest.approx([30_000] * 10, abs=30)


def test_equal_values_share_a_bucket_and_the_domain_has_them_all():
    data = {"x": [0] * 8 + [5, np.inf]}
    workflow = fitted(ops.Bucketize(quantiles={"x": 5}, out_dtype="int8"), data)
    result = load(data, workflow)["x"]
    assert (result.to_list(), result.dtype) == ([0] * 8 + [4, 4], np.int8)


@pytest.mark.parametrize("dtype", ["int64", "float16", "float32", "float64"])
@pytest.mark.parametrize(("frequent", "count"), [(0, 90), (0, 5), (5, 40), (11, 90)])
def test_a_value_that_fills_a_quantile_has_a_bucket_to_itself(frequent, count, dtype):
    data = {"x": np.array([frequent] * count + [*range(1, 11)], dtype)}
    workflow = fitted(ops.Bucketize(quantiles=4), data)
    values = np.arange(0, 13, 1 if dtype == "int64" else 0.5).astype(dtype)
    buckets = workflow.transform({"x": values})["x"].values
    assert values[buckets == buckets[values == frequent]].tolist() == [frequent]


def test_a_frequent_value_is_cut_off_also_where_values_are_binned(monkeypatch):
    monkeypatch.setattr(summaries, "MAX_BINS", 64)
    data = {"x": np.concatenate([np.full(9000, 5.3), np.linspace(1, 9, 1000)])}
    buckets = fitted(ops.Bucketize(quantiles=4), data).transform({"x": [5.0, 5.3, 5.6]})["x"]
    assert buckets.to_list() == [0, 1, 3]


@pytest.mark.parametrize("operator", LEARNERS, ids=repr)
def test_what_is_learned_is_stored_and_partial_fit_leaves_it(operator, tmp_path):
    workflow = fitted(pickle.loads(pickle.dumps(operator)), FRAME)
    expected = load(FRAME, workflow)
    workflow.save(tmp_path / "saved")
    loaded = Workflow.load(tmp_path / "saved")
    loaded.partial_fit(Dataset(FRAME * 2))
    for other in loaded, pickle.loads(pickle.dumps(workflow)):
        for name, column in other.transform(FRAME).items():
            assert_same(column, expected[name])


@pytest.mark.parametrize("operator", LEARNERS, ids=repr)
def test_columns_that_cannot_be_learned_from_are_named(operator):
    with pytest.raises(ValueError, match="has not been fitted"):
        load(FRAME, NAMES >> operator)
    with pytest.raises(TypeError, match="'city' holds strings"):
        fitted(operator, {"city": ["Oslo"]})
    with pytest.raises(ValueError, match="only nulls in column 'x', and"):
        fitted(operator, {"x": [np.nan]})


def test_a_place_of_a_vector_that_has_only_nulls_is_named():
    graph = ["a", "b"] >> ops.Stack("both") >> ops.Normalize()
    with pytest.raises(ValueError, match=r"'both' at the place \[1\]"):
        Workflow(graph).fit({"a": [1.0, 2.0], "b": [np.nan, np.nan]})


def test_an_infinite_value_has_no_moments():
    with pytest.raises(ValueError, match="'x' has values that are infinite"):
        fitted(ops.Normalize(), {"x": [1, np.inf]})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.Normalize(mean=1), "given together"),
        (lambda: ops.NormalizeMinMax(out_dtype="int32"), "type of floats"),
        (lambda: ops.Bucketize(), "either boundaries"),
        (lambda: ops.Bucketize([1], quantiles=2), "either boundaries"),
        (lambda: ops.Bucketize(quantiles=1), "at least 2"),
        (lambda: ops.Bucketize(quantiles=300, out_dtype="uint8"), "cannot number 300"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
