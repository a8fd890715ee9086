"""Tags and properties for columns whose values stay as they are."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from merlin.loader.graph import BoundSelector, Columns, ColumnSelector, OperatorTraits
from merlin.loader.ops.base import ColumnOperator
from merlin.loader.program import Emit, Value
from merlin.loader.schema import Tags
from merlin.loader.schema.tags import TagsLike, each_tag


class _Describer(ColumnOperator):
    needs_columns = True
    _own_tags: ClassVar[tuple[Tags, ...]] = ()

    def __init__(self, tags: TagsLike | None = None, *, columns: Columns | None = None) -> None:
        super().__init__(columns, tags=each_tag(tags))
        self._tags = [*self._own_tags, *each_tag(tags)]
        self._properties: dict[str, Any] = {}

    @property
    def traits(self) -> OperatorTraits:
        tagged = (self._columns or ColumnSelector("*")) if Tags.TARGET in self._tags else None
        return replace(super().traits, makes_targets=tagged)

    def lower(
        self, selector: BoundSelector, columns: Mapping[str, Value], emit: Emit
    ) -> Mapping[str, Value]:
        made = dict(columns)
        for x in self._selected(selector, columns):
            schema = x.schema.with_tags(self._tags).with_properties(self._properties)
            made[x.name] = x.described_as(schema)
        return made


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
