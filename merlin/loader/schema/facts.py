"""What is known of a column beyond its type, and decides what is right to do with it.

Facts are kept among a column's properties. So they go wherever its schema goes: through a graph,
into `to_parquet`'s files and into a saved workflow.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

Fill = int | float | str | bytes


@dataclass(frozen=True)
class History:
    """Says that a column's lists are events in time order, the oldest first."""

    events: str = ""
    """Lists for which this is the same, and not empty, have an item for each of the same events."""
    length: int | None = None
    """The most items that a list was given. A request's longer one is cut to its newest."""
    column: str | None = None
    """The column of the same rows whose earlier values it lists."""
    by: tuple[str, ...] = ()
    """The columns whose values the events of one list have in common."""
    order_by: str | None = None
    """The column of times that put its events in order."""
    of_own_rows: bool = False
    """Its events are other rows of the same data set, so a careless split leaks them."""


@dataclass(frozen=True)
class Facts:
    """Read them as `column.facts`, and change them with `column.with_facts`."""

    history: History | None = None
    summed_up: History | None = None
    """It was computed from such lists, as a pooled vector is, and a split can leak it like them."""
    looks_ahead: float | None = None
    """It is known only this long after its row's time: in seconds, or in plain times' unit."""
    looked_up_by: tuple[str, ...] = ()
    """It depends only on the earlier events of this key."""
    without_events: Fill | None = None
    """What it then holds for a key that has none, unless that is null."""
    is_weight: bool = False
    """It weighs each row in the loss. As a feature it would give the label away."""
    is_coded: bool = False
    """It holds a vocabulary's codes, and no longer the raw ids."""
    reserved: tuple[int, ...] = ()
    """Those of its codes that stand for no id, but for unknown ones, nulls or padding."""
    fill: Fill | None = None
    """What its nulls hold by someone's choice. Without one, a null that is no NaN is an error
    wherever `valid` is lost."""
    is_fill_general: bool = False
    """Its `fill` was given for all columns at once, and so was not meant for a label."""
    is_padded: bool = False
    """What is not valid in it may be padding."""
    padding: Fill | None = None
    """What its padding holds, or will hold unless `Padding` is told otherwise."""
    ignored: int | None = None
    """What a target holds where there is nothing to predict. It is always padded with this."""
    fixed_sizes: tuple[int, ...] = ()
    """The sizes of its first axes after the rows. They are held as ragged, since a later one is."""

    @property
    def events(self) -> str:
        """That of its `history`, if it has one."""
        return self.history.events if self.history else ""

    @property
    def own_rows(self) -> History | None:
        """The history by which it holds what other rows of the same data set hold."""
        return self.summed_up or (
            self.history if self.history and self.history.of_own_rows else None
        )

    @property
    def layout(self) -> dict[str, Any]:
        """Those that hold for anything with a value at each of the column's places."""
        history = self.history and replace(self.history, column=None)
        return {"history": history, "is_padded": self.is_padded, "fixed_sizes": self.fixed_sizes}

    @classmethod
    def of(cls, properties: Mapping[str, Any]) -> Self:
        stated = {name: properties[key] for name, key in _KEYS.items() if key in properties}
        for name in "history", "summed_up":
            if history := stated.get(name):
                stated[name] = History(**history | {"by": tuple(history["by"])})
        stated |= {name: tuple(one) for name, one in stated.items() if isinstance(one, list)}
        for name in "fill", "padding", "without_events":
            if isinstance(one := stated.get(name), Mapping):
                stated[name] = bytes.fromhex(one["hex"]) if "hex" in one else float(one["float"])
        return cls(**stated)

    def stated_in(self, properties: Mapping[str, Any]) -> dict[str, Any]:
        """`properties`, with these facts in place of any that it had."""
        others = {key: value for key, value in properties.items() if key not in _KEYS.values()}
        for name, key in _KEYS.items():
            if (value := getattr(self, name)) is not getattr(Facts, name):  # Not the default.
                others[key] = _plain(value)
        return others


_KEYS = {
    "history": "event_list",
    "summed_up": "from_event_lists",
    "looks_ahead": "known_after",
    "looked_up_by": "from_events_of",
    "without_events": "without_events",
    "is_weight": "sample_weight",
    "is_coded": "categorified",
    "reserved": "reserved_codes",
    "fill": "null_fill",
    "is_fill_general": "null_fill_is_general",
    "is_padded": "padded",
    "padding": "padding_fill",
    "ignored": "masked_target_fill",
    "fixed_sizes": "fixed_sizes",
}
"""The property of each fact. Users' files hold these names."""


def _plain(value: Any) -> Any:
    """As JSON holds it."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, History):
        return asdict(value) | {"by": list(value.by)}
    if isinstance(value, bytes):
        return {"hex": value.hex()}
    if isinstance(value, float) and not np.isfinite(value):
        return {"float": str(value)}
    return list(value) if isinstance(value, tuple) else value
