import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, LoaderBase, Tags

pytestmark = pytest.mark.filterwarnings("ignore:Initializing an NVTabular Dataset")

ROWS = {
    "id": list(range(7)),
    "history": [[row] * (row % 3 + 1) for row in range(7)],
    "pair": [[row, -row] for row in range(7)],
}


def read(dataset):
    rows = {}
    for features, _ in LoaderBase(dataset, 3):
        for name, column in features.items():
            rows.setdefault(name, []).extend(column.to_list())
    return rows


@pytest.fixture
def path(tmp_path):
    pq.write_table(pa.table(ROWS), tmp_path / "rows.parquet", row_group_size=2)
    return str(tmp_path / "rows.parquet")


@pytest.fixture(params=["file", "folder", "frame", "repartitioned", "written by merlin"])
def theirs(request, core, path, tmp_path):
    make = core.io.Dataset
    if request.param == "written by merlin":
        make(path).to_parquet(str(tmp_path / "out"))
        return make(str(tmp_path / "out"), engine="parquet")
    return {
        "file": lambda: make(path),
        "folder": lambda: make(str(tmp_path), engine="parquet"),
        "frame": lambda: make(pa.table(ROWS).to_pandas(), npartitions=3),
        "repartitioned": lambda: make(path).repartition(2),
    }[request.param]()


def test_every_row_comes_in_order(theirs):
    assert read(theirs) == ROWS


def test_its_schema_gives_the_columns_targets_and_shapes(core, theirs):
    schema = theirs.schema.without(["history"])
    schema["id"] = schema["id"].with_tags(core.schema.Tags.TARGET)
    schema["pair"] = schema["pair"].with_shape((None, 2))
    theirs.schema = schema
    features, target = LoaderBase(theirs, 3).peek()
    assert (list(features), features["pair"].shape, target.tolist()) == (
        ["pair"],
        (3, 2),
        [0, 1, 2],
    )


def test_it_can_be_the_source_of_our_dataset(theirs):
    dataset = Dataset(theirs, columns=["history"], targets="id", filters=[("id", ">", 4)])
    assert dataset.schema.select_by_tag(Tags.TARGET).column_names == ["id"]
    assert read(dataset) == {"history": ROWS["history"][5:]}


def test_its_own_options_are_kept(core, path, tmp_path):
    assert read(core.io.Dataset(path, filters=[("id", ">", 3)]))["id"] == [4, 5, 6]
    assert Dataset(core.io.Dataset(path, dtypes={"id": "int8"})).schema["id"].dtype == np.int8
    (tmp_path / "rows.csv").write_text("1;2\n3;4\n")
    text = core.io.Dataset(str(tmp_path / "rows.csv"), sep=";", names=["a", "b"])
    assert read(text) == {"a": [1, 3], "b": [2, 4]}


@pytest.mark.filterwarnings("ignore:.*null")
def test_merlins_guesses_do_not_change_the_data(core, path):
    pq.write_table(pa.table({"id": [2**60 + 1, None], "deep": [[[1], [2, 3]], [[4]]]}), path)
    theirs = core.io.Dataset(path)
    assert theirs.schema["id"].dtype.is_float
    assert read(theirs) == {"id": [2**60 + 1, 0], "deep": [[[1], [2, 3]], [[4]]]}
