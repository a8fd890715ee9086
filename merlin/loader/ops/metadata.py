"""Tags and properties for columns whose values stay as they are."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from merlin.loader.columns import Batch
from merlin.loader.graph import Columns, ColumnSelector, Traits
from merlin.loader.ops.base import ColumnOperator
from merlin.loader.schema import Schema, Tags
from merlin.loader.schema.tags import TagsLike, each_tag


class _Describer(ColumnOperator):
    needs_columns = True
    _own_tags: ClassVar[tuple[Tags, ...]] = ()

    def __init__(self, tags: TagsLike | None = None, *, columns: Columns | None = None) -> None:
        super().__init__(columns, tags=each_tag(tags))
        self._tags = [*self._own_tags, *each_tag(tags)]
        self._properties: dict[str, Any] = {}

    @property
    def traits(self) -> Traits:
        tagged = (self._columns or ColumnSelector("*")) if Tags.TARGET in self._tags else None
        return replace(super().traits, makes_targets=tagged)

    def lineage(self, col_selector: ColumnSelector) -> dict[str, list[str]]:
        return {}

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        selected = input_schema.select_by_name(self._names(col_selector))
        return input_schema + Schema(
            column.with_tags(self._tags).with_properties(self._properties) for column in selected
        )

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        return batch


class AddMetadata(_Describer, builtin=True):
    """Adds tags and properties to the columns' schemas.

    Args:
        tags: one tag or several. `Tags.TARGET` makes a column a target.
        properties: they replace any of the same name.
        columns: the names or tags of the columns to describe; by default all that are selected.

    Examples:
        >>> from merlin.loader import LoaderBase, ops
        >>> graph = ["price"] >> ops.AddMetadata(properties={"currency": "EUR"})
        >>> LoaderBase({"price": [3.5]}, 1, transforms=graph).output_schema["price"].properties
        {'currency': 'EUR'}
    """

    def __init__(
        self,
        tags: TagsLike | None = None,
        properties: Mapping[str, Any] | None = None,
        *,
        columns: Columns | None = None,
    ) -> None:
        super().__init__(tags, columns=columns)
        self._builtin_arguments["properties"] = self._properties = dict(properties or {})


class AddTags(_Describer, builtin=True):
    """Adds tags to the columns' schemas.

    Args:
        tags: one tag or several. `Tags.TARGET` makes a column a target.
        columns: the names or tags of the columns to tag; by default all that are selected.

    Examples:
        >>> from merlin.loader import LoaderBase, Tags, ops
        >>> graph = ["click"] >> ops.AddTags(Tags.TARGET)
        >>> features, click = LoaderBase({"click": [1, 0]}, 2, transforms=graph).peek()
        >>> click.tolist()
        [1, 0]
    """


class TagAsUserID(_Describer, builtin=True):
    """Adds `Tags.USER_ID` to the columns' schemas.

    Args:
        tags: further tags to add.
        columns: the names or tags of the columns to tag; by default all that are selected.

    Examples:
        >>> from merlin.loader import LoaderBase, Tags, ops
        >>> loader = LoaderBase({"user": [7]}, 1, transforms=["user"] >> ops.TagAsUserID())
        >>> loader.output_schema.select_by_tag(Tags.USER_ID).column_names
        ['user']
    """

    _own_tags = (Tags.USER_ID,)


class TagAsItemID(_Describer, builtin=True):
    """Adds `Tags.ITEM_ID` to the columns' schemas.

    Args:
        tags: further tags to add.
        columns: the names or tags of the columns to tag; by default all that are selected.

    Examples:
        >>> from merlin.loader import LoaderBase, Tags, ops
        >>> loader = LoaderBase({"item": [7]}, 1, transforms=["item"] >> ops.TagAsItemID())
        >>> loader.output_schema.select_by_tag(Tags.ITEM_ID).column_names
        ['item']
    """

    _own_tags = (Tags.ITEM_ID,)


class TagAsUserFeatures(_Describer, builtin=True):
    """Adds `Tags.USER` to the columns' schemas.

    Args:
        tags: further tags to add.
        columns: the names or tags of the columns to tag; by default all that are selected.

    Examples:
        >>> from merlin.loader import LoaderBase, Tags, ops
        >>> loader = LoaderBase({"age": [7]}, 1, transforms=["age"] >> ops.TagAsUserFeatures())
        >>> loader.output_schema.select_by_tag(Tags.USER).column_names
        ['age']
    """

    _own_tags = (Tags.USER,)


class TagAsItemFeatures(_Describer, builtin=True):
    """Adds `Tags.ITEM` to the columns' schemas.

    Args:
        tags: further tags to add.
        columns: the names or tags of the columns to tag; by default all that are selected.

    Examples:
        >>> from merlin.loader import LoaderBase, Tags, ops
        >>> loader = LoaderBase({"price": [7]}, 1, transforms=["price"] >> ops.TagAsItemFeatures())
        >>> loader.output_schema.select_by_tag(Tags.ITEM).column_names
        ['price']
    """

    _own_tags = (Tags.ITEM,)
