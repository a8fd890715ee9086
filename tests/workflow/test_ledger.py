"""`partial_fit` counts each row once, however often it is given."""

import shutil
from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, Workflow, ops

DAYS = [[1, 2, 2], [1, 1, 2], [1, 1, 2], [3]]
WRITERS = {
    "parquet": lambda frame, path: frame.to_parquet(path),
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "feather": lambda frame, path: frame.to_feather(path),
}


def counter():
    return Workflow(["item"] >> ops.Categorify())


def counts(workflow):
    vocabulary = workflow.vocabulary("item")
    return dict(zip(vocabulary, vocabulary.counts.tolist(), strict=True))


@pytest.mark.parametrize("suffix", WRITERS)
def test_only_the_new_files_of_a_folder_are_added_wherever_it_lies(suffix, tmp_path):
    (folder := tmp_path / "0").mkdir()
    workflow, expected = counter(), Counter()
    for day, items in enumerate(DAYS):
        WRITERS[suffix](pd.DataFrame({"item": items}), folder / f"{day}.{suffix}")
        expected.update(items)
        for _ in "first", "retry":
            workflow.partial_fit(Dataset(folder, cache_dir=tmp_path / "cache"))
        assert counts(workflow) == expected
        workflow.save(tmp_path / "saved")
        workflow = Workflow.load(tmp_path / "saved")
        folder = shutil.copytree(folder, tmp_path / str(day + 1))


def test_a_table_is_known_by_all_its_values():
    first = pd.DataFrame({"item": np.arange(100_000) % 2, "day": pd.Timestamp("2024-01-01")})
    changed, later = first.copy(), first.assign(day=pd.Timestamp("2024-01-02"))
    changed.loc[54_321, "item"] = 7
    workflow = counter().fit(first)
    for frame in first.copy(), changed, later, changed:
        workflow.partial_fit(frame)
    assert counts(workflow) == Counter(pd.concat([first, changed, later])["item"])


def test_a_file_may_come_in_parts_that_overlap(tmp_path):
    table = pa.table({"item": np.arange(100) % 7, "day": np.arange(100) % 10})
    pq.write_table(table, path := tmp_path / "log.parquet", row_group_size=30)
    workflow = counter().fit(Dataset(path, filters=[("day", "<", 3)]))
    workflow.save(tmp_path / "saved")
    workflow = Workflow.load(tmp_path / "saved")
    workflow.partial_fit(Dataset(path, filters=[("day", "in", [2, 3, 4])]))
    assert counts(workflow) == Counter(table.to_pandas().query("day < 5")["item"])
    for part in *Dataset(path).split([0.5, 0.5]), Dataset(path):
        workflow.partial_fit(part)
    assert counts(workflow) == Counter(table["item"].to_pylist())


def test_equal_files_of_other_partitions_are_other_rows(tmp_path):
    workflow = counter()
    for day in 1, 2:
        (tmp_path / f"day={day}").mkdir()
        pq.write_table(pa.table({"item": [5]}), tmp_path / f"day={day}/0.parquet")
        workflow.partial_fit(tmp_path / f"day={day}")
    assert counts(workflow.partial_fit(tmp_path)) == {5: 2}


def test_a_retry_leaves_the_encodings_and_the_sampler_as_they_are():
    log = {"item": [1, 2, 2, 3], "user": range(4), "y": [0, 1, 1, 0]}
    graph = [
        ops.CountEncoding(columns="item"),
        ops.TargetEncoding("y", fold_by="user", columns="item"),
        ops.NegativeSampler(k=1, name="n", log_q=True, columns="item"),
    ]
    day = Dataset(log | {"item": [1, 1, 4, 4]}, targets="y")
    workflow = Workflow(graph).fit(Dataset(log, targets="y")).partial_fit(day)
    names = ["CE_item", "TE_item_y", "item__log_q"]
    before = workflow.transform(log, names, training=True)
    after = workflow.partial_fit(day).transform(log, names, training=True)
    assert before["CE_item"].to_list() == [3, 2, 2, 1]
    assert [after[name].to_list() for name in names] == [before[name].to_list() for name in names]


def test_rows_of_a_call_that_failed_are_not_taken_for_counted():
    workflow = Workflow(["item"] >> ops.Categorify(dtype="int8")).fit({"item": [1]})
    for _ in "first", "retry":
        with pytest.raises(ValueError, match="int8 cannot hold"):
            workflow.partial_fit({"item": range(500)})


def test_rows_with_histories_are_known_by_the_files_that_they_came_from(tmp_path):
    (folder := tmp_path / "log").mkdir()
    workflow, expected = Workflow(["item", "item_history"] >> ops.Categorify()), Counter()
    for day, items in enumerate(DAYS):
        log = {"item": items, "user": range(len(items)), "time": [day] * len(items)}
        pq.write_table(pa.table(log), folder / f"{day}.parquet")
        expected.update(items)
        rows = Dataset(folder, cache_dir=tmp_path / "cache").with_history("item", "user", "time", 3)
        for part in *rows.split_last(1, "user", "time"), rows:
            workflow = workflow.partial_fit(part) if part.num_rows else workflow
        assert counts(workflow) == expected


def test_a_weighted_sample_is_part_of_its_table():
    data = Dataset({"item": np.arange(100) % 3})
    workflow = counter().fit(data.sample(0.5, weight="w")).partial_fit(data)
    assert counts(workflow) == {0: 34, 1: 33, 2: 33}


def test_text_is_known_when_another_pyarrow_converts_it(tmp_path, monkeypatch):
    (path := tmp_path / "day.csv").write_text("item\n1\n1\n2\n")
    workflow = counter().fit(Dataset(path, cache_dir=tmp_path / "before"))
    monkeypatch.setattr(pq, "ParquetWriter", partial(pq.ParquetWriter, write_statistics=False))
    workflow.partial_fit(Dataset(path, cache_dir=tmp_path / "after"))
    assert counts(workflow) == {1: 2, 2: 1}
