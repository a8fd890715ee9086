import numpy as np
import pytest

from merlin.loader import ColumnSchema, Dataset, LoaderBase, Schema, Tags
from merlin.loader.schema.decode import MAX_PROPERTY_DEPTH
from merlin.loader.schema.merlin import adopt_schema
from tests.schema.samples import VERSION_1, public_files, sample


@pytest.fixture
def metadata(core):
    return core.schema.io.tensorflow_metadata.TensorflowMetadata


def test_the_tags_are_merlins_and_equal_to_them(core):
    assert {tag.name: tag.value for tag in Tags} == {t.name: t.value for t in core.schema.Tags}
    column = ColumnSchema("a", core.schema.Tags.USER_ID)
    assert core.schema.Tags.USER in column.tags
    assert core.schema.Tags.ITEM not in column.tags
    assert Schema([column, "b"]).select_by_tag(core.schema.Tags.ID).column_names == ["a"]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"is_list": True},
        {"is_list": True, "is_ragged": True},
        {"is_list": True, "is_ragged": False},
        {"is_list": True, "is_ragged": False, "properties": {"value_count": {"max": 4}}},
        {"properties": {"value_count": {"min": 1, "max": 4}}},
        {"dims": (None, 3)},
        {"dims": (None, (2, 6), 8)},
    ],
)
def test_a_column_is_built_as_merlin_builds_it(core, arguments):
    ours = ColumnSchema("a", ["item"], dtype=np.int32, **arguments)
    theirs = core.schema.ColumnSchema("a", ["item"], dtype=np.int32, **arguments)
    adopted = adopt_schema(core.schema.Schema([theirs])).first
    assert (ours.is_list, ours.is_ragged) == (theirs.is_list, theirs.is_ragged)
    assert (ours.shape, ours.dtype, ours.tags) == (adopted.shape, adopted.dtype, adopted.tags)
    assert ours.value_count == adopted.value_count


def test_merlins_dtypes_and_shapes_can_be_given(core):
    shape = core.dtypes.shape.Shape((None, (1, 3), 4))
    column = ColumnSchema("a", dtype=core.dtypes.float32, shape=shape)
    assert column == ColumnSchema("a", dtype="float32", shape=(None, (1, 3), 4))


def test_merlin_reads_what_we_save(core, metadata):
    theirs = metadata.from_json_file(VERSION_1).to_merlin_schema()
    assert theirs.column_names == sample().column_names
    assert theirs.select_by_tag(core.schema.Tags.ITEM_ID).column_names == ["item"]
    assert theirs.select_by_tag(core.schema.Tags.TARGET).column_names == ["clicked"]
    assert theirs["item"].dtype.to_numpy == np.int32
    assert theirs["item"].int_domain == core.schema.schema.Domain(0, 999, "item")
    assert theirs["item"].properties["embedding_sizes"] == {"cardinality": 1000, "dimension": 16}
    assert theirs["history"].shape.as_tuple == ((0, None), (1, 20))
    assert theirs["vectors"].shape.as_tuple == ((0, None), (0, None), 8)
    assert theirs["price"].float_domain.min == -0.5
    assert theirs["città"].dtype.without_shape == core.dtypes.string


def test_merlin_reads_the_deepest_properties_that_we_save(metadata, tmp_path):
    nested = 1
    for _ in range(MAX_PROPERTY_DEPTH):
        nested = {"k": nested}
    Schema([ColumnSchema("a", properties=nested)]).save(tmp_path)
    assert metadata.from_json_file(tmp_path).to_merlin_schema()["a"].properties == nested


@pytest.mark.parametrize("write", ["to_json_file", "to_proto_text_file"])
def test_we_read_what_merlin_saves(core, metadata, tmp_path, write):
    columns = [
        ("item", ["item", "id"], {"domain": {"min": 0, "max": 9}, "own": "x"}, "int32", (None,)),
        ("history", ["list"], {}, "int64", (None, (1, 5))),
        ("vector", ["embedding"], {}, "float32", (None, 4)),
    ]
    theirs = [core.schema.ColumnSchema(*column[:4], dims=column[4]) for column in columns]
    getattr(metadata.from_merlin_schema(core.schema.Schema(theirs)), write)(str(tmp_path))
    assert list(Schema.load(tmp_path)) == [ColumnSchema(*column) for column in columns]


def test_public_schemas_mean_the_same_to_merlin_after_we_save_them(metadata, shared_data, tmp_path):
    for path in public_files(shared_data):
        read = metadata.from_json if path.suffix == ".json" else metadata.from_proto_text
        original = read(path.read_text()).to_merlin_schema()
        Schema.load(path).save(tmp_path)
        saved = metadata.from_json_file(tmp_path).to_merlin_schema()
        assert saved.column_names == original.column_names
        for column in original:
            for fact in ("tags", "is_list", "is_ragged", "value_count", "int_domain"):
                assert getattr(saved[column.name], fact) == getattr(column, fact), (path, column)


def test_merlins_schema_is_accepted_wherever_ours_is(core):
    data = {"a": [1, 2], "b": [3, 4], "label": [0, 1]}
    schema = core.schema.Schema(["b", core.schema.ColumnSchema("label", [core.schema.Tags.TARGET])])
    assigned, reset = Dataset(data), LoaderBase(Dataset(data), 2)
    assigned.schema = reset.input_schema = schema
    for loader in (LoaderBase(Dataset(data, schema=schema), 2), LoaderBase(assigned, 2), reset):
        features, label = loader.peek()
        assert {name: column.to_list() for name, column in features.items()} == {"b": [3, 4]}
        assert label.tolist() == [0, 1]
