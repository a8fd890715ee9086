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
        thinned_by: A method that left out some of every key's events, and so changed their counts.
        looks_ahead: If labels chose the rows, how long after a row's time it is known to be one.
    """

    draws: frozenset[tuple[Key, int]] = frozenset()
    direct: tuple[Key, ...] = ()
    is_last: bool = False
    thinned_by: str | None = None
    looks_ahead: float = 0

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        draws = frozenset(draw for part in parts for draw in part.draws)
        is_last = bool(parts) and all(part.is_last for part in parts)
        thinned_by = next(filter(None, (part.thinned_by for part in parts)), None)
        return cls(draws, (), is_last, thinned_by, max([0, *(one.looks_ahead for one in parts)]))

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

    def refuse_own_windows(self, method: str, by: Key, ahead: bool) -> None:
        """Counts and labels from a share of the events are not those that a server would find."""
        others = sorted(key for key, _ in self.draws if not set(key) <= set(by))
        cause = f"split(by={list(others[0])})" if others else self.thinned_by
        if cause == "split_last" and not ahead:  # The rest has all that came before it.
            cause = None
        if cause := cause or ("split_last" if self.is_last else None):
            raise ValueError(
                f"These rows went through {cause}, so their windows would lack the events that it "
                f"left out. Call {method} first, or say whose events count: events=log for the "
                "whole log, or events=these_rows."
            )


def refuse_leaks(schema: Schema, by: Key = (), order_by: str | None = None) -> None:
    """Check a split: at random, by the key `by`, or of that key's last rows by `order_by`.

    The last two are safe if all the events of a history have the row's own value of `by`.
    """
    histories = {each.name: one for each in schema if (one := each.facts.own_rows)}
    for name, history in histories.items():
        if not (by and set(by) <= set(history.by) and order_by in (None, history.order_by)):
            remedy = "split first and add the histories to each part"
            if schema[name].facts.summed_up:
                remedy = "blind=True if that is meant"
            raise ValueError(
                f"Column {name!r} holds the events of other rows, so this split would put test "
                f"events into training rows. Use {_safe_splits(list(histories.values()))}a filter "
                f"on the time, or {remedy}."
            )


def _safe_splits(histories: Sequence[History]) -> str:
    common = reduce(common_history, histories)
    if not common.by:
        return ""
    key = repr(common.by[0] if len(common.by) == 1 else list(common.by))
    last = f"split_last(n, {key}, {common.order_by!r}), " if common.order_by else ""
    return f"{last}split(fractions, by={key}) or "
