"""An ordered set of column descriptions."""

import difflib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, overload

from merlin.loader.schema import storage
from merlin.loader.schema.column_schema import ColumnSchema
from merlin.loader.schema.tags import Tags, TagsLike, each_tag, parts_of

Names = str | Iterable[str]
Quantifier = Callable[[Iterable[bool]], bool]


class Schema:
    """Columns by name, in order. Selections return new schemas; only `[name] =` changes one."""

    def __init__(
        self,
        column_schemas: Iterable[ColumnSchema | str] | Mapping[str, ColumnSchema] | None = None,
    ) -> None:
        given = column_schemas.values() if isinstance(column_schemas, Mapping) else column_schemas
        self._columns: dict[str, ColumnSchema] = {}
        for entry in [given] if isinstance(given, str) else () if given is None else given:
            column = ColumnSchema(entry) if isinstance(entry, str) else entry
            if not isinstance(column, ColumnSchema):
                raise TypeError(f"A schema is made of names and ColumnSchemas, got {column!r}.")
            if column.name in self._columns:
                raise ValueError(f"Column {column.name!r} is listed twice; rename or drop one.")
            self[column.name] = column

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> "Schema":
        """Read a JSON or pbtxt schema file, or the one in a folder. `path` may be a URL."""
        return cls(storage.load(path, storage_options))

    def save(
        self, path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        """Write JSON that merlin-core reads too. A path without a suffix is a folder."""
        storage.save(self, path, storage_options)

    @property
    def column_schemas(self) -> Mapping[str, ColumnSchema]:
        return self._columns

    @property
    def column_names(self) -> list[str]:
        return list(self._columns)

    @property
    def first(self) -> ColumnSchema:
        if not self._columns:
            raise ValueError("The schema has no columns, so it has no first one.")
        return next(iter(self))

    def select_by_name(self, names: Names) -> "Schema":
        """The named columns, in the order of `names`. An unknown name is an error."""
        return Schema(self[name] for name in each_name(names))

    def excluding_by_name(self, names: Names) -> "Schema":
        excluded = set(each_name(names))
        return Schema(column for column in self if column.name not in excluded)

    def select_by_tag(self, tags: TagsLike, pred_fn: Quantifier = any) -> "Schema":
        """The columns that have any of `tags`, or with `pred_fn=all` every one."""
        wanted = [parts_of(tag) for tag in each_tag(tags)]
        return Schema(each for each in self if pred_fn(parts <= each.tags for parts in wanted))

    def excluding_by_tag(self, tags: TagsLike, pred_fn: Quantifier = any) -> "Schema":
        return self - self.select_by_tag(tags, pred_fn)

    def get(self, name: str, default: ColumnSchema | None = None) -> ColumnSchema | None:
        return self._columns.get(name, default)

    def copy(self) -> "Schema":
        return Schema(self)

    # Merlin's other names for the same things.
    without = remove_col = excluding_by_name
    remove_by_tag = excluding_by_tag
    __copy__ = copy

    @overload
    def __getitem__(self, name: str) -> ColumnSchema: ...

    @overload
    def __getitem__(self, name: list[str] | tuple[str, ...]) -> "Schema": ...

    def __getitem__(self, name: str | list[str] | tuple[str, ...]) -> "ColumnSchema | Schema":
        if isinstance(name, list | tuple):
            return self.select_by_name(name)
        if name not in self._columns:
            raise UnknownColumnError(name, self._columns)
        return self._columns[name]

    def __setitem__(self, name: str, column: ColumnSchema) -> None:
        if not isinstance(column, ColumnSchema):
            raise TypeError(f"A schema holds ColumnSchema objects, got {column!r} for {name!r}.")
        self._columns[name] = column if column.name == name else column.with_name(name)

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[ColumnSchema]:
        return iter(list(self._columns.values()))  # A copy, so that a loop may assign columns.

    def __len__(self) -> int:
        return len(self._columns)

    def __add__(self, other: "Schema") -> "Schema":
        """The columns of both; where a name is in both, `other` describes it."""
        if not isinstance(other, Schema):
            return NotImplemented
        return Schema(self._columns | other._columns)

    def __sub__(self, other: "Schema") -> "Schema":
        if not isinstance(other, Schema):
            return NotImplemented
        return self.excluding_by_name(other.column_names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self._columns == other._columns

    def __repr__(self) -> str:
        return "Schema([" + "".join(f"\n    {column!r}," for column in self) + "\n])"


class UnknownColumnError(KeyError, ValueError):
    """A name that is not among the columns: a failed lookup, or a bad argument."""

    def __init__(self, name: object, known: Iterable[str]) -> None:
        super().__init__(name, list(known))

    def __str__(self) -> str:
        name, known = self.args
        close = difflib.get_close_matches(str(name), known, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        more = f" and {len(known) - 30} more" if len(known) > 30 else ""
        return f"There is no column {name!r}.{hint} The columns are {known[:30]}{more}."


def each_name(names: Names) -> list[str]:
    """One name or several as a list without repeats."""
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def target_names(schema: Schema) -> list[str]:
    return schema.select_by_tag(Tags.TARGET).column_names
