"""Tags: what a column means, as opposed to what it holds."""

from collections.abc import Iterable
from enum import Enum


class Tags(Enum):
    """The well-known tags. Any other string is a tag too.

    Loaders return the columns tagged `TARGET` as the targets. `USER_ID` stands for `USER` and `ID`
    together, and likewise `ITEM_ID`, `SESSION_ID` and `TEXT_TOKENIZED`. A member's name as
    a string means that member. `CONTINUOUS`, `EMBEDDING`, and `CATEGORICAL` or `ID` replace one
    another.

    Examples:
        >>> from merlin.loader import ColumnSchema, Tags
        >>> sorted(ColumnSchema("item", [Tags.ITEM_ID, "categorical"]).tags, key=str)
        [Tags.CATEGORICAL, Tags.ID, Tags.ITEM, Tags.ITEM_ID]
    """

    CATEGORICAL = "categorical"
    CONTINUOUS = "continuous"
    LIST = "list"
    SEQUENCE = "sequence"
    TEXT = "text"
    TOKENIZED = "tokenized"
    TIME = "time"
    EMBEDDING = "embedding"

    ID = "id"
    USER = "user"
    ITEM = "item"
    SESSION = "session"
    CONTEXT = "context"

    TARGET = "target"
    REGRESSION = "regression"
    CLASSIFICATION = "classification"
    BINARY = "binary"
    MULTI_CLASS = "multi_class"

    USER_ID = "user_id"
    ITEM_ID = "item_id"
    SESSION_ID = "session_id"
    TEXT_TOKENIZED = "text_tokenized"
    BINARY_CLASSIFICATION = "binary_classification"
    MULTI_CLASS_CLASSIFICATION = "multi_class_classification"

    def __eq__(self, other: object) -> bool:
        # Without this, a test for one of merlin-core's tags would be quietly false.
        known = type(other) is Tags or type(other).__module__ == "merlin.schema.tags"
        return known and getattr(other, "_value_", None) == self._value_

    def __hash__(self) -> int:
        return hash(self._name_)

    def __repr__(self) -> str:
        return f"Tags.{self.name}"


Tag = Tags | str
TagsLike = Tag | Iterable[Tag]

_BY_VALUE = {tag.value: tag for tag in Tags}
_COMPOUND = {
    Tags.USER_ID: (Tags.USER, Tags.ID),
    Tags.ITEM_ID: (Tags.ITEM, Tags.ID),
    Tags.SESSION_ID: (Tags.SESSION, Tags.ID),
    Tags.TEXT_TOKENIZED: (Tags.TEXT, Tags.TOKENIZED),
}
# A column is of one of these kinds at most.
_KINDS = ({Tags.CATEGORICAL, Tags.ID}, {Tags.CONTINUOUS}, {Tags.EMBEDDING})


def each_tag(tags: TagsLike | None) -> list[Tag]:
    """One tag or several as a list, with the names of well-known tags replaced by members."""
    found: list[Tag] = []
    if tags is None:
        return found
    for tag in tags if isinstance(tags, Iterable) and not isinstance(tags, str) else [tags]:
        text = tag.value if isinstance(tag, Enum) else tag  # merlin-core has its own enum.
        if not isinstance(text, str):
            raise TypeError(f"A tag is a member of Tags or a string, got {tag!r}.")
        found.append(_BY_VALUE.get(text.lower(), text))
    return found


def parts_of(tag: Tag) -> frozenset[Tag]:
    """What a column needs in order to match `tag`: `USER_ID` means `USER` and `ID`."""
    return frozenset(_COMPOUND.get(tag, (tag,)) if isinstance(tag, Tags) else (tag,))


def tag_set(tags: TagsLike | None) -> frozenset[Tag]:
    """`tags` together with the parts of the compound ones."""
    listed = each_tag(tags)
    return frozenset(listed).union(*map(parts_of, listed))


def with_overrides(old: frozenset[Tag], tags: TagsLike) -> frozenset[Tag]:
    """`tags`, and those of `old` that do not make the column another kind."""
    new = tag_set(tags)
    if not any(kind & new for kind in _KINDS):
        return old | new
    ousted = {tag for kind in _KINDS if not kind & new for tag in kind}
    return new | {tag for tag in old if not parts_of(tag) & ousted}


def of_one_kind(tags: frozenset[Tag]) -> frozenset[Tag]:
    """`tags` without the contradictions that merlin-core refuses."""
    return next((with_overrides(tags, kind & tags) for kind in _KINDS if kind & tags), tags)
