"""What a user can say about text files, and the limits on them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TextOptions:
    """How to read text files. Whatever is None is detected."""

    sep: str | None = None
    names: tuple[str, ...] | None = None
    list_sep: Mapping[str, str] = field(default_factory=dict)
    dtypes: Mapping[str, Any] = field(default_factory=dict)
    encoding: str | None = None
    decimal: str | None = None
