import gzip

import pytest

from merlin.loader import Dataset, LoaderBase


def columns(dataset):
    features, _ = next(LoaderBase(dataset, batch_size=dataset.num_rows))
    return {name: column.to_list() for name, column in features.items()}


def test_a_folder_of_headerless_parts_loads_as_one_typed_data_set(tmp_path):
    (folder := tmp_path / "days").mkdir()
    (folder / "day_0.tsv.gz").write_bytes(gzip.compress(b"1\t12345678\t007\n"))
    (folder / "day_1.tsv.gz").write_bytes(gzip.compress(b"2.5\t123e4567\t8\n"))
    dataset = Dataset(folder, names=["x", "id", "zip"], dtypes={"zip": "int16"}, cache_dir=tmp_path)
    assert columns(dataset) == {"x": [1, 2.5], "id": ["12345678", "123e4567"], "zip": [7, 8]}


def test_json_events_load_as_parallel_lists(tmp_path):
    (path := tmp_path / "sessions.jsonl").write_text(
        f'{{"events": [{{"id": {2**63}, "type": "view"}}, {{"id": 1, "type": "buy"}}]}}\n{{}}\n'
    )
    assert columns(Dataset(path, cache_dir=tmp_path)) == {
        "events.id": [[2**63, 1], []],
        "events.type": [["view", "buy"], []],
    }


def test_a_column_that_a_later_header_lacks_is_an_error_naming_the_text_file(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    (tmp_path / "b.csv").write_text("x\n3\n")
    with pytest.raises(ValueError, match=r"b\.csv"):
        columns(Dataset(str(tmp_path / "*.csv"), columns=["y"], cache_dir=tmp_path))
