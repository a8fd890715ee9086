"""Files in the formats that came after 3de99fc, as the first code with each of them wrote it.

If a test fails, mend the code. Never write the files again.
"""

import datetime as dt
import math
import shutil

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, Tags, Workflow
from merlin.loader.sharded import Adagrad, FeatureConfig, ShardedEmbedding, TableConfig
from tests.release.sources import STORED

WRITTEN = STORED / "written-1"
"""3,600 rows in two files, from `to_parquet`. The first is too large for a ledger to read whole."""


def one_more_row():
    """In Arrow, since pandas 1 has only nanoseconds, and those would be other data."""
    at = pa.array([1_704_132_000_000], pa.timestamp("ms", "Asia/Tokyo"))
    price = pa.array(np.array([math.nan]), from_pandas=True)
    return pa.table({"item": [2], "price": price, "at": at, "label": [1]})


def training_data():
    columns = ["item", "price", "at"]
    parts = [Dataset(WRITTEN), Dataset(one_more_row())]
    return Dataset(parts, columns=columns, targets="label", fill_null={"price": -1.0})


def test_a_written_folder_opens_with_its_schema():
    dataset = Dataset(WRITTEN)
    assert dataset.compute()["item"].tolist() == [row % 3 for row in range(3_600)]
    assert dataset.schema.select_by_tag(Tags.TARGET).column_names == ["label"]


def test_a_written_folder_shows_that_it_lost_a_file(tmp_path):
    max(shutil.copytree(WRITTEN, tmp_path / "copy").glob("*.parquet")).unlink()
    with pytest.raises(FileNotFoundError, match="lacks 1 of the"):
        Dataset(tmp_path / "copy")


def test_a_workflow_of_version_2_reads_a_request_as_training_was_read():
    workflow = Workflow.load(STORED / "workflow-2")
    answer = workflow.transform({"item": [2, 7], "price": math.nan, "at": dt.datetime(2024, 5, 6)})
    assert {name: column.to_list() for name, column in answer.items()} == {
        "item": [1, 0],
        "price": [-1, -1],
        "at": [1_714_921_200_000] * 2,
    }
    with pytest.raises(ValueError, match="count 'ms'"):
        workflow.transform({"item": 2, "price": 1.0, "at": 1_714_921_200})


def test_a_workflow_of_version_2_knows_the_rows_that_it_has_counted():
    workflow = Workflow.load(STORED / "workflow-2")
    workflow.partial_fit(training_data())
    assert workflow.vocabulary("item").counts.tolist() == [1_201, 1_200, 1_200]


def test_a_checkpoint_of_version_3_opens_by_id():
    """The ids "a" to "c" had the weights 1 to 3, and then one step gave "b" a gradient of 3."""
    table = TableConfig("table", dim=1, ids=["c", "b", "a"])
    tables = ShardedEmbedding([FeatureConfig("id", table)], Adagrad(1.0, 16), shards=3)
    tables.load(STORED / "checkpoint-3")
    assert tables.step == 1
    np.testing.assert_allclose(tables.weights("table")[:3, 0], [3, 2 - 3 / 5, 1], rtol=1e-6)
