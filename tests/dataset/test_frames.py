"""A data set's rows as pandas frames."""

import numpy as np
import pandas as pd
import pytest

from merlin.loader import Dataset

FRAME = pd.DataFrame(
    {
        "id": np.arange(70_000),
        "price": np.where(np.arange(70_000) % 3, 1.5, np.nan),
        "city": ["Oslo", "Lima"] * 35_000,
        "time": pd.date_range("2024-01-01", periods=70_000, freq="s"),
    }
)


def test_the_frames_are_the_rows_in_order(tmp_path):
    FRAME.to_parquet(tmp_path / "a.parquet")
    dataset = Dataset(tmp_path / "a.parquet", fill_null=0)
    pd.testing.assert_frame_equal(dataset.compute(), pd.read_parquet(tmp_path / "a.parquet"))
    frames = list(dataset.to_iter(columns=["city", "id"]))
    assert len(frames) == 2
    pd.testing.assert_frame_equal(pd.concat(frames, ignore_index=True), FRAME[["city", "id"]])


def test_filters_apply_even_if_they_leave_no_row():
    assert Dataset(FRAME, filters=[("id", "in", [5, 69_000])]).compute()["id"].tolist() == [
        5,
        69_000,
    ]
    empty = Dataset(FRAME, columns=["id"], filters=[("id", "<", 0)])
    assert (empty.compute().shape, list(empty.to_iter())) == ((0, 1), [])


def test_an_id_beside_a_null_is_not_rounded():
    assert Dataset({"id": [2**60 + 1, None]}).compute()["id"].tolist() == [2**60 + 1, None]


def test_an_unknown_column_is_refused_at_once():
    with pytest.raises(KeyError, match="cty"):
        Dataset(FRAME).to_iter("cty")
