"""A shuffle of sorted data whose groups are large against the buffer."""

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, LoaderBase, Workflow, ops
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.errors import PerformanceWarning
from tests.pipeline.support import ROW_BYTES, batches, flat, grouped, on_ranks, reads, stored

ROWS = 12_000
IDS = np.arange(ROWS)
TABLE = pa.table(
    {
        "id": IDS,
        "user": IDS // 40,
        "price": pa.array(IDS / 4, mask=IDS % 11 == 0),
        "city": pa.array(IDS % 97).cast(pa.string()),
        "seen": [list(range(row, row + row % 4)) for row in range(ROWS)],
    }
)
CHEAP = [("city", "!=", "3")]


@pytest.fixture(autouse=True)
def large_groups(monkeypatch):
    monkeypatch.setattr("merlin.loader.sources.views.subsets._LARGE_GROUP_ROWS", 1000)


def parquet(folder, name="rows.parquet", table=TABLE, **options):
    (path := folder / name).parent.mkdir(exist_ok=True)
    pq.write_table(table, path, ROWS // 2, **{"data_page_size": 500} | options, write_batch_size=90)
    return path


def files(folder, **options):
    return Dataset(parquet(folder), cache_dir=folder / "cache", **options)


def remote(folder, **options):
    content = parquet(folder, **options).read_bytes()
    fsspec.filesystem("memory").pipe(f"/{folder.name}.parquet", content)
    return Dataset(f"memory://{folder.name}.parquet")


def hive(folder):
    for day in range(2):
        parquet(folder, f"day={day}/0.parquet", TABLE[day * ROWS // 2 :][: ROWS // 2])
    return Dataset(folder)


def arrow(folder, new=pa.ipc.new_file, compression=None):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with new(folder / "rows.arrow", TABLE.schema, options=options) as writer:
        writer.write_table(TABLE, max_chunksize=ROWS // 2)
    return Dataset(folder / "rows.arrow")


def polars(folder):
    pytest.importorskip("polars").from_arrow(TABLE).write_ipc(folder / "rows.arrow")
    return Dataset(folder / "rows.arrow")


def orc(folder):
    pytest.importorskip("pyarrow.orc").write_table(TABLE, folder / "rows.orc")
    return Dataset(folder / "rows.orc")


def dask(_):
    frame = TABLE.select(["id", "user"]).to_pandas()
    return Dataset(pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=2))


def delta(folder):
    pytest.importorskip("deltalake").write_deltalake(folder, TABLE)
    return Dataset(folder)


def transformed(folder, operator):
    graph = ["id", "city", "seen"] + (["user"] >> operator)
    return Workflow(graph).fit_transform(files(folder, filters=CHEAP))


SOURCES = {
    "parquet": files,
    "parquet in one page": lambda tmp: Dataset(parquet(tmp, data_page_size=2**20)),
    "gzip": lambda tmp: Dataset(parquet(tmp, compression="gzip")),
    "remote": remote,
    "remote with an index": lambda tmp: remote(tmp, write_page_index=True),
    "hive": hive,
    "cached": lambda tmp: files(tmp, cache="memory"),
    "converted": lambda tmp: files(tmp, dtypes={"id": "int32", "seen": "float32"}),
    "table": lambda _: Dataset(TABLE),
    "arrow file": arrow,
    "arrow stream": lambda tmp: arrow(tmp, pa.ipc.new_stream),
    "arrow file, compressed": lambda tmp: arrow(tmp, compression="zstd"),
    "arrow file from polars": polars,
    "orc": orc,
    "dask": dask,
    "delta": delta,
    "filtered": lambda tmp: files(tmp, filters=CHEAP),
    "filtered and split": lambda tmp: files(tmp, filters=CHEAP).split([0.7, 0.3])[0],
    "head": lambda tmp: files(tmp).head(8_000),
    "weighted sample": lambda tmp: files(tmp).sample({"3": 0.5}, by="city", weight="weight"),
    "joined": lambda tmp: Dataset([files(tmp).head(5_000), Dataset(TABLE[5_000:])]),
    "split_last": lambda tmp: files(tmp).split_last(3, "user", "id")[0],
    "with_history": lambda tmp: files(tmp).with_history("city", "user", "id", 3),
    "workflow": lambda tmp: transformed(tmp, ops.Normalize()),
    "workflow with a function": lambda tmp: transformed(tmp, ops.LambdaOp(lambda x: x + 1)),
}


def columns(steps):
    """Each column's values over all the steps, with None for a null."""
    steps = [features for features, _ in steps]
    return {name: flat(step[name].to_list() for step in steps) for name in steps[0]}


@pytest.mark.parametrize("name", SOURCES)
def test_every_batch_draws_evenly_on_all_the_rows(name, tmp_path):
    dataset = SOURCES[name](tmp_path)
    ordered, contents = columns(LoaderBase(dataset, ROWS)), contents_of(dataset)
    size = dataset.num_rows // 3 * (contents.reader(dataset.schema).row_bytes + 4)
    mixed = columns(LoaderBase(dataset, 500, shuffle=True, buffer_size=size))
    place = {row: place for place, row in enumerate(ordered["id"])}
    places = np.array([place[row] for row in mixed["id"]])
    assert sorted(places) == list(range(len(place)))
    for column, values in mixed.items():
        assert repr(values) == repr([ordered[column][at] for at in places])
    shares = places[: len(places) // 500 * 500].reshape(-1, 500) / len(places)
    for rate in 0.1, 0.5, 0.7:
        assert np.sqrt(np.mean(((shares < rate).mean(axis=1) - rate) ** 2)) < 0.05


def test_a_redrawn_sample_is_cut_from_each_epochs_own_rows(tmp_path):
    sample = files(tmp_path, columns="id").sample(0.5, redraw=True)
    cut, whole = (LoaderBase(sample, 500, True, buffer_size=size) for size in (20_000, "1MB"))
    for _ in range(2):
        assert sorted(flat(batches(cut))) == sorted(flat(batches(whole)))


def test_an_epoch_of_runs_resumes_and_resizes_exactly(tmp_path):
    dataset = files(tmp_path, columns="id")
    options = {"shuffle": True, "buffer_size": 2_000 * ROW_BYTES}
    whole, loader = (
        batches(LoaderBase(dataset, 100, **options)),
        LoaderBase(dataset, 100, **options),
    )
    seen, state = flat(batches(loader, 25)), stored(loader)
    resumed = LoaderBase(dataset, 100, shuffle=True)
    resumed.load_state_dict(state)
    assert batches(resumed) == whole[25:]
    for ranks, batch_size, steps in (3, 70, 11), (5, 33, 17), (2, 128, None):
        for loader in on_ranks(dataset, ranks, batch_size, shuffle=True):
            loader.load_state_dict(state)
            seen += flat(batches(loader, steps))
        state = stored(loader)
    assert sorted(seen) == IDS.tolist()


def test_a_group_that_is_read_whole_is_read_once_for_each_window():
    dataset = grouped([6_000] * 2)
    contents_of(dataset).source.seeks = False
    batches(LoaderBase(dataset, 500, shuffle=True, buffer_size=4_000 * ROW_BYTES))
    assert sorted(reads(dataset)) == [0, 0, 0, 1, 1, 1]


def test_reading_a_large_group_many_times_is_said_to_be_slow(tmp_path, monkeypatch):
    monkeypatch.setattr("merlin.loader.pipeline.config._LARGE_GROUP_BYTES", 10_000)
    LoaderBase(files(tmp_path), 500, shuffle=True, buffer_size=50_000)
    with pytest.warns(PerformanceWarning, match=r"12,000 rows.*several times.*convert"):
        LoaderBase(arrow(tmp_path, compression="zstd"), 500, shuffle=True, buffer_size=50_000)


@pytest.mark.parametrize("is_stored", [False, True])
def test_matrices_keep_their_values_in_a_split_of_a_slice(is_stored, tmp_path):
    matrices = pa.array(
        [[[row, 1]] * 3 for row in range(900)], pa.list_(pa.list_(pa.int16(), 2), 3)
    )
    table = pa.table({"id": range(900), "matrix": matrices})[100:]
    part = Dataset(parquet(tmp_path, table=table) if is_stored else table).split([0.5, 0.5])[0]
    for shuffle in False, True:
        found = columns(LoaderBase(part, 50, shuffle, buffer_size=5_000))
        assert found["matrix"] == [[[row, 1]] * 3 for row in found["id"]]
