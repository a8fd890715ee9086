import copy
import pickle

import pytest

from merlin.loader import ColumnSchema, Schema, Tags


@pytest.fixture
def schema():
    return Schema(
        [
            ColumnSchema("user", [Tags.USER, Tags.ID]),
            ColumnSchema("item", Tags.ITEM_ID),
            ColumnSchema("age", Tags.USER),
            "label",
        ]
    )


def test_it_behaves_as_an_ordered_collection(schema):
    assert [column.name for column in schema] == ["user", "item", "age", "label"]
    assert (len(schema), "age" in schema, "other" in schema) == (4, True, False)
    assert schema.first is schema["user"] is schema.get("user") is schema.column_schemas["user"]
    assert schema.get("other") is None
    assert pickle.loads(pickle.dumps(schema)) == schema == Schema(schema.column_schemas)


def test_one_name_is_one_column():
    assert Schema("user").column_names == ["user"]


@pytest.mark.parametrize(
    ("select", "names"),
    [
        (lambda s: s.select_by_name(["label", "user", "label"]), ["label", "user"]),
        (lambda s: s.select_by_name("age"), ["age"]),
        (lambda s: s[["age", "item"]], ["age", "item"]),
        (lambda s: s.excluding_by_name(["user", "other"]), ["item", "age", "label"]),
        (lambda s: s.without(["user"]).remove_col("age"), ["item", "label"]),
        (lambda s: s - Schema(["item", "other"]), ["user", "age", "label"]),
        (lambda s: s.select_by_tag("user"), ["user", "age"]),
        (lambda s: s.select_by_tag(Tags.USER_ID), ["user"]),
        (lambda s: s.select_by_tag([Tags.USER_ID, Tags.ITEM_ID]), ["user", "item"]),
        (lambda s: s.select_by_tag([Tags.USER, Tags.ID], pred_fn=all), ["user"]),
        (lambda s: s.select_by_tag([]), []),
        (lambda s: s.excluding_by_tag(Tags.ID), ["age", "label"]),
        (lambda s: s.remove_by_tag(Tags.USER), ["item", "label"]),
    ],
)
def test_selections_leave_the_schema_alone(schema, select, names):
    assert select(schema).column_names == names
    assert len(schema) == 4


def test_an_unknown_name_suggests_a_close_one(schema):
    with pytest.raises(KeyError, match="Did you mean 'label'"):
        schema["lable"]
    with pytest.raises(ValueError, match="no column 'lable'"):
        schema.select_by_name(["user", "lable"])


@pytest.mark.parametrize("duplicate", [copy.copy, Schema.copy])
def test_assignment_keeps_the_order_and_does_not_reach_a_copy(schema, duplicate):
    before = duplicate(schema)
    for column in schema:
        schema[column.name] = column.with_tags("seen")
    schema["new"] = ColumnSchema("misnamed")
    assert schema.select_by_tag("seen").column_names == before.column_names
    assert schema["new"].name == "new"
    assert not before.select_by_tag("seen")


def test_in_a_sum_the_right_side_describes_shared_names(schema):
    total = schema + Schema([ColumnSchema("item", dtype="int8"), "new"])
    assert total.column_names == ["user", "item", "age", "label", "new"]
    assert total["item"] == ColumnSchema("item", dtype="int8")


def test_bad_contents_are_refused(schema):
    with pytest.raises(ValueError, match="'a' is listed twice"):
        Schema(["a", "a"])
    with pytest.raises(TypeError, match="names and ColumnSchemas"):
        Schema([1])
    with pytest.raises(TypeError, match="holds ColumnSchema"):
        schema["a"] = "int32"
    with pytest.raises(ValueError, match="no columns"):
        _ = Schema().first
