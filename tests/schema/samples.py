"""Schemas that the tests of the stored format share."""

from pathlib import Path

from merlin.loader import ColumnSchema, Schema, Tags

# Written by the first release from `sample()`. Never write it again: add a file beside it.
VERSION_1 = Path(__file__).with_name("version_1.json")


def sample():
    ids = {"domain": {"min": 0, "max": 999, "name": "item"}}
    sizes = {"embedding_sizes": {"cardinality": 1000, "dimension": 16}}
    return Schema(
        [
            ColumnSchema("item", [Tags.ITEM_ID, Tags.CATEGORICAL], ids | sizes, "int32"),
            ColumnSchema("history", ["mine"], ids, "int64", (None, (1, 20))),
            ColumnSchema("vectors", Tags.EMBEDDING, None, "float16", (None, None, 8)),
            ColumnSchema("price", None, {"domain": {"min": -0.5, "max": 9.1}}, "float64"),
            ColumnSchema("hash", None, {"domain": {"min": 0, "max": 2**64 - 1}}, "uint64"),
            ColumnSchema("rank", [Tags.ID, Tags.CONTINUOUS], {"is_list": "no"}, "uint8"),
            ColumnSchema("città", None, {"note": None}, str, (None, 3)),
            ColumnSchema("clicked", Tags.TARGET, None, bool),
            ColumnSchema("open", None, {"domain": {"max": 5}}),
        ]
    )


def public_files(shared_data):
    paths = sorted(shared_data.glob("merlin/**/*schema.*"))
    assert {path.suffix for path in paths} == {".json", ".pbtxt"}
    return paths
