import gzip

import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase, Workflow, ops
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.sources.text import CellRules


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


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_key_that_changes_shape_can_be_left_out_or_kept_as_text(tmp_path):
    (path := tmp_path / "meta.jsonl").write_text(
        '{"id": 1, "place": [], "price": "$3"}\n{"id": 2, "place": "third", "price": "$4"}\n'
    )
    assert columns(Dataset(path, columns="id", cache_dir=tmp_path)) == {"id": [1, 2]}
    for options in {}, {"columns": "id", "targets": "place"}:  # These find it in the cache.
        with pytest.raises(
            ValueError, match=r"meta\.jsonl: on line 2, .*'place': str(.|\n)*columns="
        ):
            Dataset(path, cache_dir=tmp_path, **options)
    kept = Dataset(path, columns="place", dtypes={"place": str}, cache_dir=tmp_path)
    assert columns(kept) == {"place": ["[]", "third"]}


def test_an_option_that_only_text_has_says_that_a_file_is_text(tmp_path):
    (path := tmp_path / "day_0.gz").write_bytes(gzip.compress(b"1\t000000ff\n0\t00000010\n"))
    with pytest.raises(ValueError, match="engine="):
        Dataset(path)
    for source in path, tmp_path:
        days = Dataset(source, names=["y", "C1"], dtypes={"C1": "hex"}, cache_dir=tmp_path / ".c")
        assert columns(days) == {"y": [1, 0], "C1": [255, 16]}


@pytest.mark.parametrize("options", [{"dtypes": {"a": "hex"}}, {"null_values": ["-"]}])
def test_options_for_text_are_refused_for_other_sources(options):
    with pytest.raises(ValueError, match="is for CSV and JSON Lines files"):
        Dataset({"a": ["ff"]}, **options)


def test_a_data_set_tells_how_its_cells_were_read(tmp_path):
    (path := tmp_path / "a.csv").write_text("price;tags\n2,5;a|b\n")
    dataset = Dataset(path, list_sep={"tags": "|"}, null_values="-", cache_dir=tmp_path)
    assert contents_of(dataset).specs["tags"].cells == CellRules(
        "|", ("-",), decimal=",", is_inferred=True
    )
    assert contents_of(Dataset({"a": [1]})).specs["a"].cells is None


def test_a_number_too_large_for_its_float_is_an_error(tmp_path):
    options = {"dtypes": {"x": "float32"}, "cache_dir": tmp_path}
    (tmp_path / "a.csv").write_text("id,x\n1,inf\n2,\n3,0.5\n")
    assert Dataset(tmp_path / "a.csv", **options).num_rows == 3
    (tmp_path / "b.csv").write_text("id,x\n1,inf\n2,\n3,1e99\n")
    with pytest.raises(ValueError, match=r"b\.csv.*'x' holds 1e\+99"):
        Dataset(tmp_path / "b.csv", **options)


@pytest.fixture
def day(tmp_path):
    def day(text, suffix=".csv", **options):
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}{suffix}").write_text(text)
        return Dataset(path, cache_dir=tmp_path / "cache", **options)

    return day


def test_ids_that_are_digits_on_one_day_join_those_that_are_text(day):
    monday, tuesday = day("item\n007\n12\n"), day("item\n7\n12\n")
    assert columns(Dataset([monday, tuesday])) == {"item": ["007", "12", "7", "12"]}
    assert columns(Dataset([tuesday, monday])) == {"item": ["7", "12", "007", "12"]}
    with pytest.raises(ValueError, match="item"):
        Dataset([monday, day("item\n007\n", dtypes={"item": "int64"})])


def test_an_id_with_leading_zeros_never_gets_the_code_of_another(day):
    def fitted(**options):
        return Workflow(["item"] >> ops.Categorify()).fit(day("item\n7\n12\n", **options))

    monday = day("item\n007\n7\n")
    for later in monday, {"item": ["007"]}:
        with pytest.raises(ValueError, match=r"dtypes=\{'item': str\}"):
            fitted().transform(later)
    assert len(set(columns(fitted(dtypes={"item": str}).transform(monday))["item"])) == 2
    assert len(set(columns(fitted(dtypes={"item": "int64"}).transform(monday))["item"])) == 1


def test_a_workflow_hashes_an_id_alike_on_every_day(day):
    workflow = Workflow(["item"] >> ops.HashBucket(1000)).fit(monday := day("item\n007\n12\n"))
    for data in monday, day("item\n7\n12\n"):
        assert columns(workflow.transform(data))["item"][1] == 713


@pytest.mark.parametrize("cell", ["", "NA"])
def test_a_column_that_is_empty_on_a_later_day_joins_any_type(day, cell):
    first, text = day("coupon,n\nSALE,1\n,2\n"), f"coupon,n\n{cell},3\n"
    workflow = Workflow(["coupon"] >> ops.Categorify()).fit(first)
    null = columns(workflow.transform(first))["coupon"][1]
    assert columns(workflow.transform(day(text)))["coupon"] == [null]
    for test in (
        ("=", "SALE"),
        ("!=", "SALE"),
        ("in", ["SALE"]),
        ("not in", ["SALE"]),
        ("in", [None]),
    ):
        filters = [("coupon", *test)]
        typed = Dataset(pa.table({"coupon": pa.nulls(1, pa.string())}), filters=filters)
        assert day(text, filters=filters).num_rows == typed.num_rows
    for both in Dataset([first, day(text)]), Dataset([day(text), first]):
        assert both.compute()["coupon"].dropna().tolist() == ["SALE"]
    assert len(list(LoaderBase(day(text), 1, transforms=["coupon"] >> ops.HashBucket(9)))) == 1


def test_an_integer_that_a_float_would_round_is_an_error(day):
    options = {"dtypes": {"x": "float32"}}
    assert columns(day("x\n1\n16777216\n", **options)) == {"x": [1, 16777216]}
    assert columns(day("x\n0.5\n16777217\n", **options)) == {"x": [0.5, 16777216]}
    for dtype, value in ("float32", 2**24 + 1), ("float32", -(2**24) - 1), ("float64", 2**53 + 1):
        with pytest.raises(ValueError, match=f"holds {value}"):
            day(f"x\n+1\nNA\n{value}\n", dtypes={"x": dtype})


def test_a_saved_workflow_reads_requests_as_the_file_was_read(day, tmp_path):
    formats = {"t": "%m/%d/%Y %I:%M %p", "hour": "%y%m%d%H"}
    text = "t,hour,price\n11/13/2019 8:36 PM,14102105,$12.5\n"
    train = day(text, time_format=formats, dtypes={"price": "float32"})
    Workflow(["t", "hour", "price"] >> ops.AddTags(["raw"])).fit(train).save(tmp_path / "saved")
    workflow = Workflow.load(tmp_path / "saved")
    for hour in "14102105", 14102105:
        served = workflow.transform(
            {"t": ["11/13/2019 8:36 PM"], "hour": [hour], "price": ["$12.5"]}
        )
        assert {name: column.to_list() for name, column in served.items()} == columns(train)
    with pytest.raises(ValueError, match=r"time_format=\{'hour': '%y%m%d%H'\}"):
        workflow.transform(day(text, time_format={"t": formats["t"]}, dtypes={"price": "float32"}))


def test_a_folder_of_different_tables_is_to_be_opened_file_by_file(tmp_path):
    (tmp_path / "movies.csv").write_text("movie,title\n1,Up\n")
    (tmp_path / "ratings.csv").write_text("user,movie\n7,1\n")
    with pytest.raises(ValueError, match="different tables, open each as its own Dataset"):
        Dataset(tmp_path, cache_dir=tmp_path / ".cache")
