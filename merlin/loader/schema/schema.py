"""An ordered set of column descriptions."""

import difflib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, overload

import fsspec

from merlin.loader.errors import IgnoredDataWarning
from merlin.loader.schema import storage
from merlin.loader.schema.column_schema import ColumnSchema
from merlin.loader.schema.decode import NotASchemaError
from merlin.loader.schema.tags import Tags, TagsLike, each_tag, parts_of

Names = str | Iterable[str]
Quantifier = Callable[[Iterable[bool]], bool]


class Schema:
    """Columns by name, in order. Selections return new schemas; `[name] =` changes one in place.

    `schema[name]` is a column and `schema[names]` a schema. `left + right` has the columns of both,
    and `left - right` those that `right` lacks.

    Args:
        column_schemas: `ColumnSchema`s or plain names, in order, or a dict of the former.

    Examples:
        >>> from merlin.loader import ColumnSchema, Schema, Tags
        >>> schema = Schema([ColumnSchema("item", Tags.ITEM_ID), "clicked"])
        >>> schema["clicked"] = schema["clicked"].with_tags(Tags.TARGET)
        >>> schema.excluding_by_tag(Tags.TARGET).column_names
        ['item']
    """

    def __init__(
        self,
        column_schemas: Iterable[ColumnSchema | str] | Mapping[str, ColumnSchema] | None = None,
    ) -> None:
        self._columns: dict[str, ColumnSchema] = {}
        if isinstance(column_schemas, Schema):
            self._columns.update(column_schemas._columns)
            return
        given = column_schemas.values() if isinstance(column_schemas, Mapping) else column_schemas
        for entry in [given] if isinstance(given, str) else () if given is None else given:
            column = ColumnSchema(entry) if isinstance(entry, str) else entry
            if not isinstance(column, ColumnSchema):
                raise TypeError(f"A schema is made of names and ColumnSchemas, got {column!r}.")
            if column.name in self._columns:
                raise ValueError(f"Column {column.name!r} is listed twice; rename or drop one.")
            self._columns[column.name] = column

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> "Schema":
        """Read a JSON or pbtxt schema file.

        Args:
            path: The file, or a folder that holds one. It may be a URL.
            storage_options: Passed to the fsspec file system.
        """
        return cls(storage.load(path, storage_options))

    def save(
        self, path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        """Write JSON that merlin-core reads too.

        Properties may hold numbers, strings, None, lists, and dicts with string keys.

        Args:
            path: The file, or a folder if it has no suffix. It may be a URL.
            storage_options: Passed to the fsspec file system.
        """
        storage.save(self, path, storage_options)

    @property
    def column_schemas(self) -> Mapping[str, ColumnSchema]:
        """The columns by name."""
        return self._columns

    @property
    def column_names(self) -> list[str]:
        """The names, in order."""
        return list(self._columns)

    @property
    def first(self) -> ColumnSchema:
        """The first column."""
        if not self._columns:
            raise ValueError("The schema has no columns, so it has no first one.")
        return next(iter(self))

    def select_by_name(self, names: Names) -> "Schema":
        """The named columns, in the order of `names`.

        Args:
            names: One name or several. An unknown one is an error.
        """
        return _schema_of({name: self[name] for name in each_name(names)})

    def excluding_by_name(self, names: Names) -> "Schema":
        """The columns other than the named ones.

        Args:
            names: One name or several. Unknown ones are ignored.
        """
        excluded = set(each_name(names))
        return _schema_of(
            {name: one for name, one in self._columns.items() if name not in excluded}
        )

    def select_by_tag(self, tags: TagsLike, pred_fn: Quantifier = any) -> "Schema":
        """The columns that match `tags`.

        Args:
            tags: One tag or several.
            pred_fn: `any` to match one of `tags`, `all` to match every one.
        """
        wanted = [parts_of(tag) for tag in each_tag(tags)]
        return Schema(each for each in self if pred_fn(parts <= each.tags for parts in wanted))

    def excluding_by_tag(self, tags: TagsLike, pred_fn: Quantifier = any) -> "Schema":
        """The columns that do not match `tags`.

        Args:
            tags: One tag or several.
            pred_fn: `any` to match one of `tags`, `all` to match every one.
        """
        return self - self.select_by_tag(tags, pred_fn)

    def get(self, name: str, default: ColumnSchema | None = None) -> ColumnSchema | None:
        """The column of this name, if there is one.

        Args:
            name: The column's name.
            default: What to return if there is none.
        """
        return self._columns.get(name, default)

    def copy(self) -> "Schema":
        """A schema that can be changed separately."""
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
        return _schema_of(self._columns | other._columns)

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


def _schema_of(checked: dict[str, ColumnSchema]) -> Schema:
    schema = object.__new__(Schema)
    schema._columns = checked
    return schema


def find_schema(filesystem: fsspec.AbstractFileSystem, folder: str) -> Schema | None:
    """The first of `.merlin/schema.json`, `schema.json` and `schema.pbtxt` in `folder`.

    Other tools write files named `schema.json` too. Those are passed over, with a warning.
    """
    for path in storage.files_in(filesystem, folder):
        try:
            return Schema(storage.read(filesystem, path)) or None
        except NotASchemaError as error:
            if path.endswith(storage.FILE_NAMES[0]):  # No other tool writes there.
                raise
            warnings.warn(f"{error} It is ignored.", IgnoredDataWarning, stacklevel=2)
    return None


def each_name(names: Names) -> list[str]:
    """One name or several as a list without repeats."""
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def is_rider(column: ColumnSchema) -> bool:
    """A target or weight, which every graph passes on and no `"*"` or tag selects."""
    return Tags.TARGET in column.tags or column.facts.is_weight


def rider_names(schema: Schema) -> list[str]:
    return [each.name for each in schema if is_rider(each)]


def target_names(schema: Schema) -> list[str]:
    return [each.name for each in schema if Tags.TARGET in each.tags]
