"""Tags: what a column means, as opposed to what it holds."""

from collections.abc import Iterable
from enum import Enum


class Tags(Enum):
    """The well-known tags. Any other string is a tag too."""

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


def each_tag(tags: TagsLike | None) -> list[Tag]:
    """One tag or several as a list, with the names of well-known tags replaced by members."""
    found: list[Tag] = []
    for tag in [tags] if isinstance(tags, str | Enum) else tags or ():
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
