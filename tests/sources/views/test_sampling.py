import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.sources.parquet.source import ParquetSource
from tests.dataset.reading import notes, read, write
from tests.events.logs import KEYS, in_files, listed, random_log


def frame_of(data):
    return pd.DataFrame(read(data, 1000))


@pytest.mark.parametrize("seed", range(4))
def test_a_split_by_key_keeps_each_keys_rows_together_in_order(seed, tmp_path):
    frame, by = random_log(seed), KEYS[seed]
    parts = [frame_of(one) for one in in_files(frame, tmp_path).split([0.4, 0, 0.6], seed, by=by)]
    assert sorted(row for part in parts for row in part["id"]) == frame["id"].tolist()
    assert [len(part) > 0 for part in parts] == [True, False, True]
    for part in parts[::2]:
        whole_keys = frame.merge(part[listed(by)].drop_duplicates()).sort_values("id")
        assert part.to_dict("list") == whole_keys.to_dict("list")


def test_a_keys_part_depends_only_on_the_key_and_the_seed():
    def chosen(users, seed=0):
        return set(
            read(Dataset({"user": users}).split([0.2, 0.8], seed, by="user")[0], 9999)["user"]
        )

    users = np.arange(-5000, 5000)
    assert len(chosen(users)) == pytest.approx(2000, abs=150)
    assert chosen(users[::-2].astype(np.int16)) == chosen(users) & set(users[::-2])
    assert len(chosen(users) & chosen(users, 1)) == pytest.approx(400, abs=80)


@pytest.mark.parametrize("seed", range(6))
def test_a_sample_has_each_values_share_to_the_row(seed, tmp_path):
    frame = random_log(seed)
    by, shares = [("item", {0: 0.5, 3: 0, 7: 0.3, 99: 0.1}), ("name", {"0": 0.25})][seed % 2]
    found = frame_of(in_files(frame, tmp_path).sample(shares, by=by, weight="weight", seed=seed))
    for value, rows in frame.groupby(by):
        assert (found[by] == value).sum() == round(len(rows) * shares.get(value, 1))
    expected = frame[frame["id"].isin(found["id"])]
    weights = [float(np.float32(1 / shares.get(value, 1))) for value in expected[by]]
    assert found.to_dict("list") == expected.assign(weight=weights).to_dict("list")


def test_every_row_is_as_likely_even_in_tiny_groups():
    log = Dataset([{"id": range(start, start + 3)} for start in range(0, 30, 3)])
    drawn = [read(log.sample(0.2, seed=seed))["id"] for seed in range(300)]
    assert set(map(len, drawn)) == {6}
    assert np.allclose(np.bincount(np.ravel(drawn)), 60, atol=25)


@pytest.mark.parametrize(
    ("values", "key"),
    [
        (pa.array([False, True]), 0),
        (pa.array([0.1, 1], pa.float32()), 0.1),
        (pa.array([None, 1]), None),
        (pa.array([0, 1], pa.date32()), "1970-01-01"),
        (pa.array(["a", "b"]).dictionary_encode(), "a"),
        (pa.array([0, 1], pa.int8()), np.int64(0)),
    ],
)
def test_shares_find_their_values_as_filters_do(values, key):
    data = Dataset(pa.table({"id": [0, 1], "by": values}), columns="id")
    assert read(data.sample({key: 0}, by="by", weight="weight")) == {"id": [1], "weight": [1]}


def test_the_weights_can_be_read_alone():
    data = Dataset({"id": range(8)}).sample(0.25, weight="weight")
    data.schema = data.schema.select_by_name(["weight"])
    assert read(data) == {"weight": [4, 4]}
    assert data.schema["weight"].dtype == np.float32


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda data: data.sample(2), "from 0 to 1"),
        (lambda data: data.sample({0: float("nan")}, by="id"), "from 0 to 1"),
        (lambda data: data.sample({0: 0.5}), "by='label'"),
        (lambda data: data.sample(0.5, by="id"), "by='label'"),
        (lambda data: data.sample({"0": 0.5}, by="id"), "cannot equal ['0']"),
        (lambda data: data.sample(0.5, weight="id"), "'id' already"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises((TypeError, ValueError)) as error:
        call(Dataset({"id": range(8)}))
    assert words in notes(error)


@pytest.mark.parametrize(
    "call",
    [
        lambda data: data.head(),
        lambda data: data.split([1]),
        lambda data: data.sample(0.5),
        lambda data: data.k_core("id", 1),
        lambda data: data.sequences("id", "time"),
        lambda data: data.split_last(1, "id", "time"),
        lambda data: data.with_history("id", "id", "time", 1),
        lambda data: Dataset([data, data]).filter([("id", ">", 0)]),
        lambda data: Dataset([data], filters=[("id", ">", 0)]),
    ],
)
def test_only_joining_may_follow_a_redraw(call):
    data = Dataset({"id": range(8), "time": range(8)}).sample(0.5, weight="weight", redraw=True)
    with pytest.raises(ValueError, match="cannot follow sample"):
        call(data)


def test_a_part_can_be_split_again_by_the_same_key():
    train, _ = Dataset({"user": range(4000)}).split([0.5, 0.5], by="user")
    for _ in range(2):
        rows = train.num_rows
        train, held = train.filter([("user", ">=", 0)]).split([0.5, 0.5], by="user")
        assert 0.4 < held.num_rows / rows < 0.6


def test_weights_and_types_keep_what_footers_tell_of_long_rows(tmp_path):
    path = write(tmp_path / "rows.parquet", {"id": [1, 2], "seen": [[7] * 500] * 2})
    weighted = contents_of(Dataset(path).sample(1, weight="weight")).source
    joined = contents_of(Dataset([Dataset(path, dtypes={"id": "int32"})])).source
    assert weighted.row_bytes_by_group(["seen", "weight"]).min() >= 500 * 8
    assert joined.row_bytes_by_group(["seen"]).min() >= 500 * 8


def test_weights_leave_the_other_columns_to_the_page_decoder(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", {"id": range(40), "label": [0, 1] * 20}, row_group_size=20)
    weighted = Dataset(path).sample({0: 0.25}, by="label", weight="weight")
    asked, read_stored = [], ParquetSource.read_stored

    def spy(self, group, names):
        asked.extend(names)
        return read_stored(self, group, names)

    for dataset in weighted, weighted.split([0.7, 0.3])[0]:
        expected = read(dataset)
        with monkeypatch.context() as patch:
            patch.setattr(ParquetSource, "read_stored", spy)
            [(batch, _)] = LoaderBase(dataset, 40)
        assert {name: column.to_list() for name, column in batch.items()} == expected
        assert expected["weight"] == [1.0 if id % 2 else 4.0 for id in expected["id"]]
    assert asked == ["label"] * 4  # Once for each group, to draw its rows.
