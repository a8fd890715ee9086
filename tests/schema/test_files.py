import json
import os
import sys

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from merlin.loader import ColumnSchema, Schema, Tags
from merlin.loader.schema import storage
from merlin.loader.schema.schema import find_schema
from tests.schema.samples import VERSION_1, public_files, sample

LOCAL = fsspec.filesystem("file")
PBTXT = """# Written for this test.
feature {
  name: "città"
  type: INT
  value_count { min: 1 max: 4 }
  int_domain { max: 7 is_categorical: true }
  annotation {
    tag: "user"
    extra_metadata {
      [type.googleapis.com/google.protobuf.Struct] {
        fields { key: "dtype_item_size" value { number_value: 16 } }
      }
    }
  }
}
"""

values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text('aé "', max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("k"), inner),
    max_leaves=3,
)
ends = st.none() | st.integers(-(2**65), 2**65) | st.floats(allow_nan=False)
counts = {"min": st.none() | st.integers(0, 3), "max": st.none() | st.integers(3, 5)}
properties = st.fixed_dictionaries(
    {},
    optional={
        "domain": st.fixed_dictionaries({}, optional={"min": ends, "max": ends}),
        "value_count": st.fixed_dictionaries({}, optional=counts),
        **dict.fromkeys(["mine", "_dims", "is_list", "@type", "dtype_item_size"], values),
    },
)
columns = st.builds(
    ColumnSchema,
    st.text('aé "', max_size=4),
    st.lists(st.sampled_from([*Tags, "mine"]), max_size=3),
    properties,
    st.sampled_from([None, *"?bBhHiIlLefdO", "datetime64[ms]"]),
    st.lists(st.none() | st.integers(0, 3), min_size=1, max_size=4),
)


def load(tmp_path, content, name="schema.json"):
    text = content if isinstance(content, str | bytes) else json.dumps({"feature": [content]})
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return Schema.load(tmp_path / name)


def test_a_file_from_the_first_release_opens_whole():
    loaded = Schema.load(VERSION_1)
    assert list(loaded) == list(sample())
    assert loaded["open"].dtype is None


def test_saving_still_writes_the_first_format(tmp_path):
    sample().save(tmp_path)
    assert json.loads((tmp_path / "schema.json").read_text()) == json.loads(VERSION_1.read_text())


@given(st.lists(columns, max_size=3, unique_by=lambda column: column.name))
def test_a_round_trip_loses_nothing(given_columns):
    Schema(given_columns).save("memory://schemas/any.json")
    assert list(Schema.load("memory://schemas/any.json")) == given_columns


def test_an_open_dtype_is_not_float64():
    assert ColumnSchema("a") != ColumnSchema("a", dtype="float64")
    assert ColumnSchema("a", dtype="float64") != ColumnSchema("a")


def test_numpy_values_and_tuples_are_saved_as_plain_ones(tmp_path):
    given = {"domain": {"min": np.int8(0), "max": np.int64(9)}, "edges": (1, np.arange(2))}
    Schema([ColumnSchema("a", properties=given)]).save(tmp_path)
    expected = {"domain": {"min": 0, "max": 9}, "edges": [1, [0, 1]]}
    assert Schema.load(tmp_path)["a"].properties == expected


@pytest.mark.parametrize(
    "value", [object(), {1: "a"}, {"a"}, b"a", json.loads("[" * 50 + "]" * 50)]
)
def test_a_property_that_json_cannot_hold_is_refused(tmp_path, value):
    with pytest.raises(ValueError, match="Cannot save column 'a': properties"):
        Schema([ColumnSchema("a", properties={"p": value})]).save(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_the_earlier_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    sample().save(tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        Schema(["other"]).save(tmp_path)
    assert Schema.load(tmp_path) == sample()
    assert os.listdir(tmp_path) == ["schema.json"]


def test_a_folder_gives_back_what_was_last_saved_to_it(tmp_path):
    folder = tmp_path / "new" / "folder"
    Schema(["plain"]).save(folder)
    Schema(["hidden"]).save(folder / ".merlin")
    assert find_schema(LOCAL, str(folder)).column_names == ["hidden"]
    Schema(["latest"]).save(folder)
    assert Schema.load(folder).column_names == ["latest"]


def test_json_is_not_saved_under_a_pbtxt_name(tmp_path):
    with pytest.raises(ValueError, match="saved as JSON"):
        sample().save(tmp_path / "schema.pbtxt")


def test_a_folder_without_a_schema(tmp_path):
    assert find_schema(LOCAL, str(tmp_path)) is None
    with pytest.raises(FileNotFoundError, match=tmp_path.name):
        Schema.load(tmp_path)


@pytest.mark.parametrize("content", ['{"type": "object"}', '[{"name": "a"}]', "3"])
def test_another_tools_schema_is_passed_over_beside_data(tmp_path, content):
    with pytest.raises(ValueError, match=r"schema\.json is not a Merlin schema"):
        load(tmp_path, content)
    with pytest.warns(UserWarning, match=r"schema\.json is not a Merlin schema"):
        assert find_schema(LOCAL, str(tmp_path)) is None


@pytest.mark.parametrize(
    ("feature", "bits", "dtype"),
    [
        ({"type": "INT"}, None, None),
        ({"type": "FLOAT"}, None, None),
        ({}, 64, None),
        ({"type": "BYTES"}, None, "object"),
        ({"type": "INT"}, 32.0, "int32"),
        ({"type": 3}, 16, "float16"),
        ({"type": "INT", "int_domain": {"max": 200}}, 8, "uint8"),
        ({"type": "INT", "intDomain": {"max": "300"}}, 8, None),
    ],
)
def test_the_dtype_is_set_only_where_the_file_says_it(tmp_path, feature, bits, dtype):
    annotation = {"extraMetadata": [{"dtype_item_size": bits}]}
    column = load(tmp_path, {"name": "a", "annotation": annotation, **feature}).first
    assert str(column.dtype) == str(dtype)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
class TestAsEditorsSaveIt:
    def test_json(self, tmp_path, encoding, newline):
        text = json.dumps(json.loads(VERSION_1.read_text()), indent=1, ensure_ascii=False)
        assert load(tmp_path, text.replace("\n", newline).encode(encoding)) == sample()

    def test_pbtxt(self, tmp_path, encoding, newline):
        pytest.importorskip("tensorflow_metadata")
        load(tmp_path, PBTXT.replace("\n", newline).encode(encoding), "schema.pbtxt")
        domain = {"domain": {"min": 0, "max": 7}}
        expected = ColumnSchema("città", ["user", "categorical"], domain, "int16", (None, (1, 4)))
        assert find_schema(LOCAL, str(tmp_path)) == Schema([expected])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ('{"feature": [{"name": "a"', "not valid JSON.*line 1"),
        (b'{"feature": [{"name": "citt\xe0"}]}', "not UTF-8"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ('{"feature": {"name": "a"}}', '"feature" must be'),
        ('{"feature": [], "merlinLoader": {"version": 2}}', "newer merlin-loader"),
        ('{"feature": [{"name": "a", "name": "b"}]}', "two different values"),
        ('{"feature": [{"name": "a"}, {"name": "a", "type": "BYTES"}]}', "described twice"),
        ({"type": "INT"}, "feature 1 needs"),
        ({"name": "a", "type": "DOUBLE"}, "column 'a'.*DOUBLE"),
        ({"name": "a", "annotation": {"tag": "target"}}, "column 'a'.*\"tag\""),
        ({"name": "a", "intDomain": {"max": 2.5}}, "column 'a'.*whole number"),
        ({"name": "a", "floatDomain": {"max": []}}, "column 'a'"),
        ({"name": "a", "valueCount": {"min": 5, "max": 2}}, "column 'a'.*shape"),
        ({"name": "a", "merlinLoader": {"dtype": "int7"}}, "column 'a'.*int7"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=rf"schema\.json: .*{cause}"):
        load(tmp_path, content)
    with pytest.raises(ValueError, match=r"schema\.json"):
        find_schema(LOCAL, str(tmp_path))


def test_a_damaged_pbtxt_is_named(tmp_path):
    pytest.importorskip("tensorflow_metadata")
    with pytest.raises(ValueError, match=r"schema\.pbtxt: it is not a valid pbtxt"):
        load(tmp_path, PBTXT[:80], "schema.pbtxt")


def test_a_file_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(storage, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="larger than the limit"):
        Schema.load(VERSION_1)


def test_pbtxt_without_the_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_metadata.proto.v0", None)
    with pytest.raises(ImportError, match='pip install "tensorflow-metadata'):
        load(tmp_path, PBTXT, "schema.pbtxt")


def test_public_schemas_load_and_save(shared_data, tmp_path):
    pytest.importorskip("tensorflow_metadata")
    for path in public_files(shared_data):
        schema = Schema.load(path)
        schema.save(tmp_path)
        assert len(schema) >= 10
        assert list(Schema.load(tmp_path)) == list(schema)
    item = Schema.load(shared_data / "merlin/models-criteo").select_by_tag(Tags.ITEM_ID).first
    assert (item.name, item.dtype, item.int_domain.max) == ("C21", np.int64, 4384510)
    assert item.properties["embedding_sizes"] == {"dimension": 512, "cardinality": 4384510}
