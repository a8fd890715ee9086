"""What `to_parquet` notes in the metadata of each file, because Parquet's own schema cannot say it.

Other tools copy metadata into files of other columns. So notes hide only the columns that they
name as omitted, and what they say of a column that is gone is passed over.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pyarrow as pa

from merlin.loader.arrow.fields import Field, time_unit
from merlin.loader.schema import Schema
from merlin.loader.schema.decode import decode_columns
from merlin.loader.schema.encode import encode_columns
from merlin.loader.sources.source import FileSource
from merlin.loader.sources.views.earlier_splits import Splits

NOTES_KEY = b"merlin_loader"
_VERSION = 1


@dataclass(frozen=True)
class Notes:
    """The notes of one file.

    Attributes:
        columns: The schema's columns in order. Empty if the file implies all of the schema.
        omitted: The file's other columns.
        described: Those of `columns` that have tags, properties or a declared shape.
        is_alone: Whether it was written as a single file, with no schema file of its own.
        units: The units of the times that Parquet stores in another.
        splits: What its rows have been through.
    """

    columns: Sequence[str] = ()
    omitted: Sequence[str] = ()
    described: Schema = field(default_factory=Schema)
    is_alone: bool = False
    units: Mapping[str, str] = field(default_factory=dict)
    splits: Splits = field(default_factory=Splits)

    def added_to(self, schema: pa.Schema) -> pa.Schema:
        """`schema` with these notes in place of any that it had."""
        metadata = {key: one for key, one in (schema.metadata or {}).items() if key != NOTES_KEY}
        splits = self.splits
        later = {"thinned_by": splits.thinned_by, "chosen_after": splits.looks_ahead}
        if self.columns or self.units or splits.draws or splits.is_last or any(later.values()):
            document = {
                "version": _VERSION,
                "columns": self.columns,
                "omitted": self.omitted,
                "schema": encode_columns(self.described),
                "single_file": self.is_alone,
                "time_units": self.units,
                "key_splits": sorted(splits.draws),
                "last_rows": splits.is_last,
                **{key: value for key, value in later.items() if value},
            }
            metadata[NOTES_KEY] = json.dumps(document).encode()
        return schema.with_metadata(metadata) if metadata else schema.remove_metadata()

    @classmethod
    def parse(cls, text: bytes) -> Self:
        document: Any = json.loads(text)
        if document["version"] > _VERSION:
            raise ValueError(f"its format version {document['version']} needs a newer release")
        draws = frozenset((tuple(by), int(seed)) for by, seed in document["key_splits"])
        return cls(
            list(map(str, document["columns"])),
            list(map(str, document["omitted"])),
            Schema(decode_columns(document["schema"])),
            bool(document["single_file"]),
            dict(document["time_units"]),
            Splits(
                draws,
                is_last=bool(document["last_rows"]),
                thinned_by=document.get("thinned_by"),
                looks_ahead=float(document.get("chosen_after", 0)),
            ),
        )


def read_notes(files: Sequence[FileSource]) -> list[Notes]:
    """The notes of each file. Files with the same notes share one object."""
    parsed: dict[bytes, Notes] = {b"": Notes()}
    by_schema: dict[int, Notes] = {}
    for file in files:
        if id(schema := file.stored_schema) in by_schema:
            continue
        if (text := (schema.metadata or {}).get(NOTES_KEY, b"")) not in parsed:
            try:
                parsed[text] = Notes.parse(text)
            except (KeyError, TypeError, ValueError, RecursionError) as error:
                raise ValueError(
                    f"Cannot read the {NOTES_KEY.decode()!r} metadata of {file.file.name}: "
                    f"{str(error)[:300]}. Upgrade merlin-loader, or write the file without it."
                ) from None
        by_schema[id(schema)] = parsed[text]
    return [by_schema[id(file.stored_schema)] for file in files]


def lost_units(fields: Mapping[str, Field]) -> dict[str, str]:
    """Parquet stores times in seconds as milliseconds, and dates in milliseconds as days."""
    kinds = {name: one.arrow_type for name, one in fields.items()}
    return {
        name: unit
        for name, kind in kinds.items()
        if (unit := time_unit(kind)) and _in_unit(kind, unit) is not None
    }


def with_units(fields: Mapping[str, Field], notes: Sequence[Notes]) -> dict[str, Field]:
    """`fields` with the units that their times had, if all the files note the same."""
    result = dict(fields)
    for name, unit in notes[0].units.items() if notes else ():
        if name in fields and all(one.units.get(name) == unit for one in notes):
            kind = _in_unit(fields[name].arrow_type, unit)
            result[name] = fields[name] if kind is None else replace(fields[name], arrow_type=kind)
    return result


def _in_unit(kind: pa.DataType, unit: str) -> pa.DataType | None:
    """The same sort of time in `unit`, if that is one which Parquet lacks."""
    if unit == "s" and pa.types.is_timestamp(kind):
        return pa.timestamp(unit, kind.tz)
    if unit == "s" and pa.types.is_time(kind):
        return pa.time32(unit)
    return pa.date64() if unit == "ms" and pa.types.is_date(kind) else None
