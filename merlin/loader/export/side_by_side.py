"""Computes like columns as one matrix. A small request takes as long as it has nodes."""

from collections.abc import Iterable, Mapping, Sequence, Set

import numpy as np

from merlin.loader.export import perfect_hash
from merlin.loader.export.rows import Rows
from merlin.loader.export.shaping import concat, expand, reshape, split, take
from merlin.loader.export.tensor import Tensor, constant, digest, pointwise, where
from merlin.loader.export.writing import in_order

MANY = 12
"""Fewer columns save no more nodes than it takes to part them again, or to look them up as one."""
CACHED = 2**20
"""Up to so many ids, the runtime's own tables stay in the processor's cache, and are quicker."""

_POINTWISE = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Floor", "Ceil", "Round", "Cast", "Where"),
    *("Exp", "Log", "Sqrt", "Pow", "IsNaN", "And", "Or", "Xor", "Not", "BitShift", "BitwiseXor"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}


class SideBySide:
    """For vectors that each have the rows of the answer, or one.

    Attributes:
        joined: The keys of the lookups that it has made into one. None of them is `apart`.
    """

    def __init__(self, rows: Rows, apart: Set[bytes]) -> None:
        self._rows, self._apart = rows, apart
        self.joined: set[bytes] = set()
        self._forms: dict[bytes, bytes] = {}
        self._matrices: dict[tuple[bytes, ...], Tensor] = {}
        self._full: set[bytes] = set()  # The matrices that need no broadcasting.

    def stack(self, vectors: Sequence[Tensor]) -> Tensor:
        """`(rows, len(vectors))`."""
        groups = self.like(vectors)
        whole = concat([self._in_full([vectors[at] for at in one]) for one in groups])
        if (order := [at for one in groups for at in one]) != sorted(order):
            whole = take(whole, constant(np.argsort(order)))
        return Tensor("Transpose", [whole], vectors[0].dtype, (None, len(vectors)))

    def in_groups(self, vectors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Those that are quicker as the rows of a matrix, each with the rows of the answer."""
        names, made = list(vectors), dict[str, Tensor]()
        for group in self.like(list(vectors.values())):
            like = {names[at]: vectors[names[at]] for at in group}
            if len(like) >= MANY and self._share_all_nodes(like.values()):
                flat = reshape(self._in_full(list(like.values())), -1)
                parts = split(flat, len(like), self._rows.count)
                made |= {n: x.viewed_as(like[n].dtype) for n, x in zip(like, parts, strict=True)}
        return made

    def like(self, vectors: Sequence[Tensor]) -> list[list[int]]:
        """The places of those that differ only in their inputs, constants and vocabularies."""
        groups: dict[bytes, list[int]] = {}
        for place, vector in enumerate(vectors):
            groups.setdefault(self._form(vector), []).append(place)
        return list(groups.values())

    def matrix(self, like: Sequence[Tensor]) -> Tensor:
        """What broadcasts to `(len(like), rows)`."""
        if len(set(keys := tuple(each.key for each in like))) == 1:
            return like[0].viewed_as(like[0].stored)
        if keys not in self._matrices:
            self._matrices[keys] = self._matrix(like)
        return self._matrices[keys]

    def _in_full(self, like: Sequence[Tensor]) -> Tensor:
        matrix = self.matrix(like)
        return matrix if matrix.key in self._full else expand(matrix, len(like), self._rows.count)

    def _matrix(self, like: Sequence[Tensor]) -> Tensor:
        first = like[0]
        if first.value is not None:
            return constant(np.stack([each.attributes["value"] for each in like]).reshape(-1, 1))
        if first.op in _POINTWISE or (self._can_join(first) and _gain_by_joining(like)):
            inputs = [*map(self.matrix, zip(*(each.inputs for each in like), strict=True))]
            made = self._applied(like, inputs)
            is_full = any(each.key in self._full for each in inputs)
        else:
            made = self._rows.matrix([each.viewed_as(each.stored) for each in like])
            is_full = not self._rows.are_masks(like)
        if is_full:
            self._full.add(made.key)
        return made

    def _applied(self, like: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        first = like[0]
        if first.op == "LabelEncoder":
            return self._looked_up(like, *inputs)
        if first.op == "Where":  # It may merge with a lookup's own.
            return where(*inputs)
        return pointwise(first.op, *inputs, dtype=first.stored, **first.attributes)

    def _looked_up(self, lookups: Sequence[Tensor], ids: Tensor) -> Tensor:
        """No read waits for another, so those that miss the processor's cache overlap."""
        self.joined |= {each.key for each in lookups}
        distinct = {each.operation: each.attributes for each in lookups}
        built = {
            key: perfect_hash.build(each["keys_tensor"], each["values_tensor"])
            for key, each in distinct.items()
        }
        defaults = [each.attributes["default_tensor"][0] for each in lookups]
        return perfect_hash.find(ids, [built[each.operation] for each in lookups], defaults)

    def _share_all_nodes(self, like: Iterable[Tensor]) -> bool:
        def operands(x: Tensor) -> Sequence[Tensor]:
            return x.inputs if x.op in _POINTWISE or self._can_join(x) else ()

        free = {*_POINTWISE, "Input", "Constant"}
        rest = [each for each in in_order(like, (), operands) if each.op not in free]
        return not rest or (all(map(self._can_join, rest)) and _gain_by_joining(rest))

    def _can_join(self, x: Tensor) -> bool:
        has_integers = isinstance(x.attributes.get("keys_tensor"), np.ndarray)
        is_free = has_integers and x.key not in self._apart
        return is_free and perfect_hash.fits(x.attributes["values_tensor"])

    def _form(self, x: Tensor) -> bytes:
        if x.key not in self._forms:
            if x.op in _POINTWISE:
                self._forms[x.key] = digest(x.operation, *map(self._form, x.inputs))
            elif self._can_join(x):
                self._forms[x.key] = digest(x.op, self._form(x.inputs[0]))
            else:
                self._forms[x.key] = digest(x.stored, x.value is None, x.ndim)
        return self._forms[x.key]


def _gain_by_joining(lookups: Sequence[Tensor]) -> bool:
    total = sum(len(each.attributes["keys_tensor"]) for each in lookups)
    return len(lookups) >= MANY and total > CACHED
