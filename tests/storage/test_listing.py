import os

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset
from tests.dataset.reading import ids, read, write


@pytest.fixture
def folder(tmp_path):
    for number in 10, 2, 1:
        write(tmp_path / "_a [b]" / f"part-{number}.parquet", {"id": [number]})
    return tmp_path / "_a [b]"


def test_folders_and_globs_come_in_natural_order_and_lists_in_their_own(folder):
    assert ids(Dataset(folder)) == ids(Dataset(f"file://{folder}/")) == [1, 2, 10]
    assert ids(Dataset(folder.glob("*.parquet"))) == [1, 2, 10]
    assert ids(Dataset(f"{folder.parent}/_a*/part-1*.parquet")) == [1, 10]
    assert ids(Dataset([folder / "part-10.parquet", str(folder / "part-2.parquet")])) == [10, 2]


def test_a_relative_path_outlives_a_change_of_directory(folder, monkeypatch):
    monkeypatch.chdir(folder)
    dataset = Dataset(".")
    monkeypatch.chdir("/")
    assert ids(dataset) == [1, 2, 10]


def test_side_files_are_ignored(folder, recwarn):
    for name in "_SUCCESS", ".part-1.parquet.crc", "_file_list.txt", "README.md", "LICENSE.txt":
        (folder / name).write_text("not data")
    for name in "_metadata", "_temporary/0/part-3.parquet", ".ipynb_checkpoints/part-1.parquet":
        write(folder / name, {"id": [-1]})
    assert ids(Dataset(folder)) == [1, 2, 10]
    assert not recwarn


def test_files_without_a_suffix_are_recognised(tmp_path):
    write(tmp_path / "000000_0", {"id": [0]})
    (tmp_path / "000001_0").touch()
    assert ids(Dataset(tmp_path)) == [0]
    (tmp_path / "000002_0").write_bytes(b"damaged")
    with pytest.raises(ValueError, match="000002_0"):
        Dataset(tmp_path)


def test_any_fsspec_file_system_is_read(folder):
    store = fsspec.filesystem("memory")
    store.pipe_file(f"{folder.parent}/a.parquet", (folder / "part-2.parquet").read_bytes())
    assert ids(Dataset(f"memory://{folder.parent}")) == [2]


def test_links_are_followed_but_not_in_circles(folder, tmp_path):
    linked = tmp_path / "linked"
    linked.mkdir()
    (linked / "a").symlink_to(folder)
    (linked / "b.parquet").symlink_to(folder / "part-2.parquet")
    (linked / "c").symlink_to(linked)
    assert ids(Dataset(linked)) == [1, 2, 10]


def test_data_in_another_format_is_left_out_only_by_engine(folder):
    (folder / "raw.csv").write_text("id\n7\n")
    with pytest.raises(ValueError, match=r"raw\.csv"):
        Dataset(folder)
    assert ids(Dataset(folder, "csv", cache_dir=folder / ".cache")) == [7]
    with pytest.raises(ValueError, match="one format"):
        Dataset([folder / "part-1.parquet", folder / "raw.csv"])


def test_a_place_without_data_is_explained(tmp_path):
    places = {"absent": "no file or folder", "*.parquet": "Nothing matches", "": "no data files"}
    for name, message in places.items():
        with pytest.raises(FileNotFoundError, match=message):
            Dataset(tmp_path / name)
    (tmp_path / "blob").write_bytes(b"what is this")
    with pytest.raises(ValueError, match=r"format of .*blob.*engine="):
        Dataset(tmp_path / "blob")


def test_hive_partitions_are_typed_columns(tmp_path):
    columns = {
        "id": [0, 1, 2],
        "day": [2, 10, None],
        "place": ["a/b=c d%", "é", "é"],
        "zip": ["007", "12", "12"],
        "rate": [0.5, 1.0, 1.0],
        "flag": [True, False, False],
    }
    folder = tmp_path / "run=1"
    pq.write_to_dataset(pa.table(columns), folder, partition_cols=list(columns)[1:])
    assert read(Dataset(folder)) == columns
    assert read(Dataset(folder, columns="zip", dtypes={"zip": "int16"})) == {"zip": [7, 12, 12]}


def test_a_glob_or_a_list_keeps_the_partitions_of_its_files(tmp_path):
    paths = [write(tmp_path / "y=1" / f"m={m}" / "a.parquet", {"id": [m]}) for m in (1, 2)]
    for source in paths, tmp_path / "y=1" / "*" / "*.parquet":
        assert read(Dataset(source)) == {"id": [1, 2], "y": [1, 1], "m": [1, 2]}
    assert read(Dataset(paths[0])) == {"id": [1]}
    write(tmp_path / "stray.parquet", {"id": [3]})
    with pytest.raises(ValueError, match="partitioned alike"):
        Dataset(tmp_path)


def test_filters_skip_partitions_without_opening_their_files(tmp_path):
    for day in range(3):
        write(tmp_path / f"day={day}" / "a.parquet", {"id": [2 * day, 2 * day + 1]})
    assert ids(Dataset(tmp_path, filters=[[("day", "=", 0)], [("id", "=", 5)]])) == [0, 1, 5]
    (tmp_path / "day=2" / "a.parquet").write_text("damaged")
    assert ids(Dataset(tmp_path, filters=[("day", "<", 2), ("id", ">", 0)])) == [1, 2, 3]
    assert read(Dataset(tmp_path, filters=[("day", ">", 9)])) == {"id": [], "day": []}


def test_text_files_have_partitions_too(tmp_path):
    for day in range(2):
        (tmp_path / f"day={day}").mkdir()
        (tmp_path / f"day={day}" / "a.csv").write_text(f"id,name\n{day + 5},x\n")
    dataset = Dataset(tmp_path, dtypes={"day": str}, cache_dir=tmp_path / ".cache")
    assert read(dataset) == {"id": [5, 6], "name": ["x", "x"], "day": ["0", "1"]}


def test_a_link_within_the_folder_repeats_no_rows(tmp_path):
    write(tmp_path / "v1" / "a.parquet", {"id": [1]})
    write(tmp_path / "_store" / "a.parquet", {"id": [2]})
    (tmp_path / "latest").symlink_to("v1")
    (tmp_path / "v2").symlink_to("_store")
    assert ids(Dataset(tmp_path)) == [1, 2]
    assert ids(Dataset(tmp_path / "latest")) == [1]


def test_a_file_that_links_lead_to_is_read_once(tmp_path):
    write(tmp_path / "e" / "year=2024" / "day2.parquet", {"id": [2]})
    (tmp_path / "e" / "year=2024" / "latest.parquet").symlink_to("day2.parquet")
    (tmp_path / "e" / "current").symlink_to("year=2024")
    for source in "e", "e/*", "e/**", "e/*/*.parquet":
        assert read(Dataset(tmp_path / source)) == {"id": [2], "year": [2024]}


def test_links_to_one_blob_outside_the_search_are_separate_files(tmp_path):
    blob = write(tmp_path / "blobs" / "0af3", {"id": [1]})
    (tmp_path / "data").mkdir()
    for name in "a.parquet", "b.parquet":
        (tmp_path / "data" / name).symlink_to(blob)
    assert ids(Dataset(tmp_path / "data")) == ids(Dataset(tmp_path.glob("data/*"))) == [1, 1]


@pytest.mark.parametrize(
    "sources",
    [["d/*.parquet", "d/day1*"], ["d", "./d/day1.parquet"], ["d", "e"], ["d", "latest.parquet"]],
)
def test_a_list_that_has_a_file_twice_is_refused(tmp_path, monkeypatch, sources):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "d" / "day1.parquet", {"id": [1]})
    os.symlink("d", "e")
    os.symlink("d/day1.parquet", "latest.parquet")
    with pytest.raises(ValueError, match=r"day1\.parquet is in the list twice"):
        Dataset(sources)
    assert ids(Dataset([Dataset(source) for source in sources])) == [1, 1]


@pytest.mark.parametrize("name", ["{}/a.parquet", "data/{}-00000-of-00001.parquet"])
@pytest.mark.parametrize(
    "splits",
    [
        "train test",
        "Train Test",
        "trainSamples testSamples",
        "training testing",
        "train1 eval1",
        "train dev",
    ],
)
def test_training_and_held_out_rows_are_joined_only_by_a_glob(tmp_path, name, splits):
    train, test = splits.split()
    write(tmp_path / name.format(train), {"id": [1]})
    write(tmp_path / name.format("latest_contest"), {"id": [2]})
    Dataset(tmp_path)
    write(tmp_path / name.format(test), {"id": [3]})
    with pytest.raises(ValueError, match=f"such as .*/{train}.* and .*/{test}") as error:
        Dataset(tmp_path)
    assert Dataset(str(error.value).split('"')[1]).num_rows == 3


def test_a_partition_of_splits_is_a_column(tmp_path):
    pq.write_to_dataset(pa.table({"id": [1, 2], "split": ["test", "train"]}), tmp_path, ["split"])
    assert read(Dataset(tmp_path)) == {"id": [1, 2], "split": ["test", "train"]}


@pytest.mark.parametrize("name", ["my table", "café", "50%25", "a%2Fb"])
def test_a_file_url_is_unescaped(tmp_path, name):
    write(tmp_path / name / "a.parquet", {"id": [1]})
    for url in (tmp_path / name).as_uri(), f"file://{tmp_path / name}":
        assert ids(Dataset(url)) == ids(Dataset(f"{url}/*.parquet")) == [1]


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.csv")
    with pytest.raises(ValueError, match="not a regular file"):
        Dataset(tmp_path / "a.csv")
