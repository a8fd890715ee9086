"""What earlier splits left in a data set, and the splits that would leak its histories."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import count
from typing import Self

from merlin.loader.schema import Schema
from merlin.loader.schema.facts import History
from merlin.loader.schema.merging import common_history
from merlin.loader.sources.views.subsets import seeded_key

Key = tuple[str, ...]


@dataclass(frozen=True)
class Splits:
    """The splits that a data set's rows have been through.

    Attributes:
        draws: The key of each `split(by=)`, with the seed that it drew with.
        direct: The keys of those since the rows were last opened or joined. Each of these changes
            the draws of the next by that key, whatever its seed, and saved states depend on that.
        is_last: Whether the rows are the `last` of a `split_last`.
    """

    draws: frozenset[tuple[Key, int]] = frozenset()
    direct: tuple[Key, ...] = ()
    is_last: bool = False

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        draws = frozenset(draw for part in parts for draw in part.draws)
        return cls(draws, (), bool(parts) and all(part.is_last for part in parts))

    def fresh_seeds(self, by: Key, seed: int) -> Iterator[int]:
        """With the draws of an earlier split by the same key, its parts would all go one way."""
        seeds = (seeded_key(seed, turn) if turn else seed for turn in count(self.direct.count(by)))
        return (one for one in seeds if (by, one) not in self.draws)

    def has_drawn(self, seed: int) -> bool:
        return any(seed == used for _, used in self.draws)

    def after(self, by: Key, seed: int) -> Self:
        return replace(self, draws=self.draws | {(by, seed)}, direct=(*self.direct, by))

    def refuse_own_histories(self) -> None:
        if self.is_last:
            raise ValueError(
                "These rows are the last part of a split_last, so their histories would lack the "
                "events before them. Call with_history first and split its result, or pass the "
                "whole log as events=."
            )


def refuse_leaks(schema: Schema, by: Key = (), order_by: str | None = None) -> None:
    """Check a split: at random, by the key `by`, or of that key's last rows by `order_by`.

    The last two are safe if all the events of a history have the row's own value of `by`.
    """
    histories = {each.name: one for each in schema if (one := each.facts.own_rows)}
    for name, history in histories.items():
        if not (by and set(by) <= set(history.by) and order_by in (None, history.order_by)):
            raise ValueError(
                f"Column {name!r} holds the events of other rows, so this split would put test "
                f"events into training rows. Use {_safe_splits(list(histories.values()))}a filter "
                "on the time, or split first and add the histories to each part."
            )


def _safe_splits(histories: Sequence[History]) -> str:
    common = reduce(common_history, histories)
    if not common.by:
        return ""
    key = repr(common.by[0] if len(common.by) == 1 else list(common.by))
    last = f"split_last(n, {key}, {common.order_by!r}), " if common.order_by else ""
    return f"{last}split(fractions, by={key}) or "
