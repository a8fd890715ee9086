"""Clip, LogOp and Normalize."""

import math

import numpy as np
import pytest

from merlin.loader import ScalarColumn
from merlin.loader.ops import Clip, LogOp, Normalize, Padding, Stack
from tests.graph.running import apply, load, make_loader


@pytest.mark.parametrize(
    ("clip", "values", "expected"),
    [
        (Clip(0), np.array([-1.5, 2.5, np.nan, np.inf], "float32"), [0, 2.5, np.nan, np.inf]),
        (Clip(max_value=2.0), np.array([-7, 3], "int8"), [-7, 2]),
        (Clip(-5, 1000), np.array([0, 255], "uint8"), [0, 255]),
        (Clip(2**60 + 1), np.array([0, 2**64 - 1], "uint64"), [2**60 + 1, 2**64 - 1]),
        (Clip(-1e9, 1e9), np.array([1, np.inf], "float16"), [1, 65504]),
    ],
)
def test_clip_keeps_the_type(clip, values, expected):
    result = apply(clip, values)
    assert result.dtype == values.dtype
    np.testing.assert_array_equal(result.values, np.array(expected, values.dtype))


@pytest.mark.parametrize("clip", [Clip(0.5), Clip(300), Clip(max_value=-1)])
def test_clip_refuses_a_bound_that_the_column_cannot_hold(clip):
    with pytest.raises(ValueError, match="'x' is uint8"):
        make_loader({"x": np.array([1], "uint8")}, ["x"] >> clip)


@pytest.mark.parametrize("bounds", [(), (2, 1), (np.nan,), ("a",)])
def test_clip_refuses_bad_bounds(bounds):
    with pytest.raises((TypeError, ValueError), match="min_value"):
        Clip(*bounds)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [("int8", "float32"), ("int64", "float32"), ("float16", "float32"), ("float64", "float64")],
)
def test_log_is_log1p(dtype, expected):
    result = load({"x": np.array([0, 1, 127], dtype)}, ["x"] >> LogOp())["x"]
    assert result.dtype == expected
    assert result.to_list() == pytest.approx([0, math.log(2), math.log(128)], rel=1e-6)


@pytest.mark.parametrize("value", [-1, -2.5])
def test_log_refuses_values_that_have_none(value):
    with pytest.raises(ValueError, match=f"'x' has the value {value}.*Clip"):
        apply(LogOp(), [3, value])


def test_log_leaves_negative_padding_and_nan_alone():
    result = load({"x": [[0.0], [np.nan]]}, ["x"] >> Padding(2, -1) >> LogOp())
    np.testing.assert_equal(result["x"].to_list(), [[0, -1], [np.nan, -1]])


def test_normalize_centres_large_integers_before_rounding():
    result = apply(Normalize(1_700_000_000, 2), [1_700_000_001, 1_699_999_997])
    assert (result.dtype, result.to_list()) == (np.float32, [0.5, -1.5])


def test_normalize_does_not_wrap_unsigned_values():
    assert apply(Normalize(5, 1), np.array([3], "uint8")).to_list() == [-2]


def test_normalize_reads_a_series_by_name():
    frame = pytest.importorskip("pandas").DataFrame({"b": [10, 20, 30], "a": [3, 2, 1]})
    result = load(dict(frame.items()), [Normalize(frame.mean()[::-1], frame.std())])
    assert (result["a"].to_list(), result["b"].to_list()) == ([1, 0, -1], [-1, 0, 1])


def test_normalize_takes_a_mean_for_each_place():
    data, normalize = {"a": [1.0, 3.0], "b": [10.0, 30.0]}, Normalize([2, 20], [1, 5])
    assert load(data, ["a", "b"] >> Stack("x") >> normalize)["x"].to_list() == [[-1, -2], [1, 2]]
    with pytest.raises(ValueError, match="give a dict"):
        make_loader(data, ["a", "b"] >> normalize)


@pytest.mark.parametrize(("mean", "std"), [(0, 0), (0, -1), (0, [1, 0]), (np.nan, 1), (0, None)])
def test_normalize_refuses_unusable_moments(mean, std):
    with pytest.raises(ValueError, match=r"(mean|std) must be"):
        Normalize(mean, std)


@pytest.mark.parametrize("std", [1e-39, 1e-60])
def test_normalize_never_overflows_silently(std):
    with pytest.raises(ValueError, match="too large for float32"):
        apply(Normalize(0, std), ScalarColumn(np.array([5], "float32")))
