"""The rows of another source under other columns, of which some are its own, unchanged."""

from collections.abc import Mapping, Sequence
from typing import Any

from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.source import FileSource, Group, Leaf, Source, ValueRange


class Projected(Leaf):
    """A leaf that renames, retypes or adds columns. A subclass says how, by reading them.

    `unchanged` are the columns that have the values and the type of one in `whole`, each with its
    name there. The page decoder reads those from the files, as if this leaf were not in between.
    """

    def __init__(self, whole: Source, unchanged: Mapping[str, str]) -> None:
        self.whole, self.unchanged = whole, unchanged
        self.group_rows = whole.group_rows
        self.inherit(whole)

    def beneath(self, group: int) -> Group:
        return self._seen_here(self.whole.resolve(group).innermost())

    def innermost_leaves(self) -> Sequence[Leaf]:
        return self.whole.innermost_leaves()

    def overlap(self, name: str) -> float:
        return self.whole.overlap(self.unchanged[name]) if name in self.unchanged else 0

    def stored_rows(self, group: int) -> int:
        return self.whole.stored_rows(group)

    def origins(self, group: int) -> HostArray:
        return self.whole.origins(group)

    def redrawn(self, epoch: int) -> Source:
        return self.copy_with(whole=self.whole.redrawn(epoch))

    def files(self) -> Sequence[FileSource]:
        return self.whole.files()

    def bounds(self, group: int, name: str) -> ValueRange | None:
        return self.whole.bounds(group, self.unchanged[name]) if name in self.unchanged else None

    def identity(self) -> Any:
        return self.whole.identity()

    def checksums(self, *, reads: bool = True) -> list[int]:
        return self.whole.checksums(reads=reads)

    def locate(self, group: int) -> str:
        return self.whole.locate(group)

    def _seen_here(self, found: Group) -> Group:
        """A group of `whole`, with the names that its columns have here."""
        if found.columns is None and not found.constants:  # There may be thousands of names.
            return found._replace(columns=self.unchanged)
        stored = found.stored_names(list(self.unchanged.values()))
        constants = found.constants
        return found._replace(
            constants={
                name: constants[own] for name, own in self.unchanged.items() if own in constants
            },
            columns={
                name: own
                for name, own in zip(self.unchanged, stored, strict=True)
                if own is not None
            },
        )
