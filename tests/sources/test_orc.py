import pickle

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import orc

from merlin.loader import Dataset, LoaderBase
from tests.dataset.reading import ids, notes, read, write


def write_orc(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    orc.write_table(pa.table(columns), path, **options)
    return path


def test_the_columns_are_those_of_the_same_parquet(tmp_path):
    columns = {
        "tags": [[1, None], None, []],
        "id": [1, None, 3],
        "user": [{"name": "a", "age": 1.5}, None, {"name": None, "age": 2.0}],
        "at": pa.array([1, 2, 3], pa.timestamp("ns")),
    }
    dataset = Dataset(write_orc(tmp_path / "a.orc", columns, compression="zstd"))
    expected = read(Dataset(write(tmp_path / "a.parquet", columns)))
    assert read(pickle.loads(pickle.dumps(dataset))) == expected
    assert read(dataset.to_parquet(tmp_path / "copy")) == expected
    assert read(Dataset(tmp_path / "a.orc", columns=["user.age", "tags"])) == {
        name: expected[name] for name in ["user.age", "tags"]
    }


def test_a_stripe_is_a_group_and_a_shuffle_gives_every_row(tmp_path):
    numbers = np.random.default_rng(0).permutation(20_000)
    path = write_orc(tmp_path / "000000_0", {"id": numbers}, stripe_size=4096)
    fsspec.filesystem("memory").pipe_file(str(path), path.read_bytes())
    assert Dataset(path).npartitions == orc.ORCFile(path).nstripes > 1
    assert ids(Dataset(f"memory://{path}")) == numbers.tolist()
    seen = [batch["id"].values for batch, _ in LoaderBase(Dataset(path), 999, shuffle=True)]
    assert sorted(np.concatenate(seen)) == list(range(20_000))


def test_it_is_not_left_out_beside_another_format(tmp_path):
    write_orc(tmp_path / "day=1" / "part-0.orc", {"id": [1]})
    write_orc(tmp_path / "day=1" / "part-1.orc", {"id": pa.array([], pa.int64())})
    assert read(Dataset(tmp_path)) == {"id": [1], "day": [1]}
    write(tmp_path / "day=2" / "part-0.parquet", {"id": [2]})
    with pytest.raises(ValueError, match=r"part-0\.orc"):
        Dataset(tmp_path)
    assert ids(Dataset(tmp_path, "orc")) == [1]


def test_it_is_named_when_it_is_taken_for_text(tmp_path):
    write_orc(tmp_path / "000000_0", {"id": [1]})
    with pytest.raises(ValueError, match=r'not text but orc. Pass engine="orc"'):
        Dataset(tmp_path / "000000_0", "csv", cache_dir=tmp_path / "cache")


@pytest.mark.parametrize("name", ["ORCID", "PARENT", "ARROW"])
def test_text_that_begins_like_another_format_is_text(tmp_path, name):
    (tmp_path / "a.csv").write_text(f"{name},id\n5,7\n")
    assert ids(Dataset(tmp_path / "a.csv", cache_dir=tmp_path / "cache")) == [7]


def test_a_cut_or_changed_file_is_named(tmp_path):
    path = write_orc(tmp_path / "a.orc", {"id": range(100)})
    dataset = Dataset(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(OSError, match=r"a\.orc has changed"):
        ids(dataset)
    with pytest.raises(ValueError, match="not a whole ORC") as error:
        Dataset(path)
    assert "a.orc" in notes(error)


def test_an_empty_part_without_columns_adds_nothing(tmp_path):
    write_orc(tmp_path / "part-0.orc", {})
    write_orc(tmp_path / "part-1.orc", {"id": [1, 2]})
    assert ids(Dataset(tmp_path)) == [1, 2]
