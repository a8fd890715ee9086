"""Tables go through random changes, and must always have the rows that their own readers find."""

import datetime
import itertools
import operator
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset
from tests.dataset.reading import read
from tests.lakehouse import tables

pytest.importorskip("deltalake")
pytest.importorskip("pyiceberg")
import deltalake
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.transforms import DayTransform
from pyiceberg.types import DoubleType, IntegerType, LongType

SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "code": pa.string(),
        "at": pa.timestamp("us"),
        "a": pa.int32(),
        "b": pa.int32(),
        "ev": pa.list_(pa.struct({"item": pa.int32(), "dwell": pa.float64()})),
    }
)
KEPT = ("id", "code", "at", "ev")
COMPARISONS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, ">=": operator.ge}


class Changes:
    """Each method named in `STEPS` makes one commit or a few."""

    STEPS = ("append", "append", "delete", "mask", "mask", "add", "add_member", "swap", "widen")
    STEPS += ("drop_and_add", "compact")

    def __init__(self, rng):
        self.rng, self.numbers = rng, itertools.count()

    def rows(self, schema):
        count = self.rng.randint(3, 9)
        columns = {one.name: [self.value(one.type) for _ in range(count)] for one in schema}
        return pa.table(columns | {"id": [next(self.numbers) for _ in range(count)]}, schema)

    def value(self, kind):
        rng = self.rng
        if rng.random() < 0.15:
            return None
        if pa.types.is_struct(kind):
            return {member.name: self.value(member.type) for member in kind}
        if kind.num_fields:
            return [self.value(kind.value_type) for _ in range(rng.randrange(3))]
        if pa.types.is_timestamp(kind):
            return datetime.datetime(2024, 3, rng.randint(1, 2), rng.choice([0, 10]))
        is_text = kind in (pa.string(), pa.large_string())
        return rng.choice(["07", "7", "a/é"]) if is_text else rng.randrange(5)

    def two_numbers(self, names):
        return self.rng.sample([name for name in names if name not in KEPT], 2)

    def some_positions(self, rows):
        return self.rng.sample(range(rows), self.rng.randint(1, rows))

    def new_name(self):
        return f"new {next(self.numbers)}"


class Delta(Changes):
    def __init__(self, rng, folder, seed):
        super().__init__(rng)
        options = {"delta.enableDeletionVectors": "true"}
        options["delta.columnMapping.mode"] = ["name", "id"][seed % 2]
        keys = [["code"], ["at"], []][seed % 3]
        self.source, self.field_ids = folder, itertools.count(100)
        deltalake.DeltaTable.create(folder, SCHEMA, partition_by=keys, configuration=options)

    @property
    def table(self):
        return deltalake.DeltaTable(self.source)

    @property
    def schema(self):
        return pa.schema(self.table.schema().to_arrow())

    def expected(self):
        return tables.delta_rows(self.source)

    def append(self):
        deltalake.write_deltalake(self.source, self.rows(self.schema), mode="append")

    def delete(self):
        self.table.delete(f"id % 4 = {self.rng.randrange(4)}")

    def mask(self):
        for add in tables.live_adds(self.source):
            if self.rng.random() < 0.5 and not add.get("deletionVector"):
                rows = pq.read_metadata(self.source / add["path"]).num_rows
                positions = self.some_positions(rows)
                tables.set_vector(self.source, add, positions, self.rng.choice("uip"))

    def compact(self):
        """deltalake cannot optimize a table with mapped columns."""
        rows = pa.Table.from_pylist(self.expected().to_pylist(), self.schema)
        deltalake.write_deltalake(self.source, rows, mode="overwrite")

    def field(self, name):
        number = next(self.field_ids)
        notes = {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": f"c{number}"}
        return {"name": name, "type": "integer", "nullable": True, "metadata": notes}

    def change_two(self, change):
        def edit(fields):
            by_name = {field["name"]: field for field in fields}
            change(*(by_name[name] for name in self.two_numbers(by_name)))

        tables.change_schema(self.source, edit)

    def add(self):
        tables.change_schema(self.source, lambda all: all.append(self.field(self.new_name())))

    def add_member(self):
        def edit(fields):
            fields[5]["type"]["elementType"]["fields"].insert(0, self.field(self.new_name()))

        tables.change_schema(self.source, edit)

    def swap(self):
        def edit(one, other):
            one["name"], other["name"] = other["name"], one["name"]

        self.change_two(edit)

    def widen(self):
        self.change_two(lambda one, _: one.update(type="long"))

    def drop_and_add(self):
        self.change_two(lambda one, _: one.update(self.field(one["name"])))


class Iceberg(Changes):
    def __init__(self, rng, folder, seed):
        super().__init__(rng)
        self.catalog = SqlCatalog("test", uri="sqlite:///:memory:", warehouse=f"file://{folder}")
        self.catalog.create_namespace("shop")
        small_groups = {"write.parquet.row-group-limit": "3"}
        self.source = self.catalog.create_table("shop.log", SCHEMA, properties=small_groups)
        with self.source.update_spec() as spec:
            if seed % 3 == 0:
                spec.add_identity("code")
            elif seed % 3 == 1:
                spec.add_field("at", DayTransform())

    def expected(self):
        return self.source.scan().to_arrow()

    def append(self):
        self.source.append(self.rows(self.source.schema().as_arrow()))

    def delete(self):
        self.source.delete(f"id < {self.rng.randint(1, 6)}")

    def mask(self):
        for file in self.rng.sample(files := tables.data_files(self.source), min(2, len(files))):
            rows = [(file.file_path, at) for at in self.some_positions(file.record_count)]
            tables.delete_positions(self.source, rows, file.partition)

    def compact(self):
        self.source.overwrite(self.expected())

    def change(self, method, *arguments, **options):
        with self.source.update_schema() as schema:
            getattr(schema, method)(*arguments, **options)

    def two(self):
        return self.two_numbers(column.name for column in self.source.schema().fields)

    def add(self):
        default = self.rng.choice([None, 3])
        self.change("add_column", self.new_name(), IntegerType(), default_value=default)

    def add_member(self):
        default = self.rng.choice([None, 0.5])
        self.change("add_column", ("ev", self.new_name()), DoubleType(), default_value=default)

    def swap(self):
        one, other = self.two()
        for old, new in (one, "spare"), (other, one), ("spare", other):
            self.change("rename_column", old, new)

    def widen(self):
        self.change("update_column", self.two()[0], LongType())

    def drop_and_add(self):
        self.change("delete_column", name := self.two()[0])
        self.change("add_column", name, IntegerType())


def flat_columns(table):
    """The columns of a batch, from Python's values."""
    columns = {name: table[name].to_pylist() for name in table.column_names if name != "ev"}
    columns["at"] = table["at"].cast(pa.int64()).to_pylist()
    for member in table["ev"].type.value_type:
        lists = (events or [] for events in table["ev"].to_pylist())
        columns[f"ev.{member.name}"] = [[one and one[member.name] for one in row] for row in lists]
    return columns


def check(dataset, expected):
    expected = pa.Table.from_pylist(tables.by_id(expected), expected.schema)
    found, wanted = read(dataset), flat_columns(expected)
    order = sorted(range(dataset.num_rows), key=found["id"].__getitem__)
    assert {name: [values[at] for at in order] for name, values in found.items()} == wanted
    assert tables.by_id(dataset) == tables.by_id(expected)
    for column in expected.schema:
        if pa.types.is_integer(column.type):
            assert dataset.schema[column.name].dtype == column.type.to_pandas_dtype()


@pytest.mark.filterwarnings("ignore:Delete operation did not match")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("format", [Delta, Iceberg])
def test_a_table_has_the_rows_and_types_that_its_own_reader_finds(tmp_path, format, seed):
    rng = random.Random(seed)
    changes = format(rng, tmp_path, seed)
    for step in ["append", *rng.sample(Changes.STEPS, len(Changes.STEPS))]:
        getattr(changes, step)()
        expected = changes.expected()
        check(Dataset(changes.source), expected)
        name = rng.choice([name for name in expected.column_names if name != "ev"])
        if values := [value for value in expected[name].to_pylist() if value is not None]:
            value, (sign, compare) = rng.choice(values), rng.choice([*COMPARISONS.items()])
            passes = [one is not None and compare(one, value) for one in expected[name].to_pylist()]
            chosen = Dataset(changes.source, filters=[(name, sign, value)])
            check(
                chosen,
                pa.Table.from_pylist(
                    [*itertools.compress(expected.to_pylist(), passes)], expected.schema
                ),
            )
