"""Computes like columns as one matrix. A small request takes as long as it has nodes."""

from collections.abc import Sequence

import numpy as np

from merlin.loader.export.shaping import concat, expand, reshape, take
from merlin.loader.export.tensor import Tensor, constant, digest, pointwise

_POINTWISE = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Floor", "Ceil", "Round", "Cast", "Where"),
    *("Exp", "Log", "Sqrt", "Pow", "IsNaN", "And", "Or", "Xor", "Not", "BitShift", "BitwiseXor"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}


class SideBySide:
    """For vectors that each have `rows` values, or one."""

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows
        self._forms: dict[bytes, bytes] = {}
        self._matrices: dict[tuple[bytes, ...], Tensor] = {}

    def stack(self, vectors: Sequence[Tensor]) -> Tensor:
        """`(rows, len(vectors))`."""
        groups, rows = self.like(vectors), self._rows
        parts = [expand(self.matrix([vectors[at] for at in one]), len(one), rows) for one in groups]
        whole = concat([part.viewed_as(vectors[0].dtype) for part in parts])
        if (order := [at for one in groups for at in one]) != sorted(order):
            whole = take(whole, constant(np.argsort(order)))
        return Tensor("Transpose", [whole], whole.dtype, (None, len(vectors)))

    def like(self, vectors: Sequence[Tensor]) -> list[list[int]]:
        """The places of those that differ only in their inputs and constants."""
        groups: dict[bytes, list[int]] = {}
        for place, vector in enumerate(vectors):
            groups.setdefault(self._form(vector), []).append(place)
        return list(groups.values())

    def matrix(self, like: Sequence[Tensor]) -> Tensor:
        """What broadcasts to `(len(like), rows)`."""
        if len(set(keys := tuple(each.key for each in like))) == 1:
            return like[0]
        if keys not in self._matrices:
            self._matrices[keys] = self._matrix(like)
        return self._matrices[keys]

    def _matrix(self, like: Sequence[Tensor]) -> Tensor:
        first = like[0]
        if first.op in _POINTWISE:
            inputs = map(self.matrix, zip(*(each.inputs for each in like), strict=True))
            return pointwise(first.op, *inputs, dtype=first.stored, **first.attributes)
        if first.value is not None:
            return constant(np.array([each.value for each in like]).reshape(-1, 1))
        return reshape(concat([expand(each, self._rows) for each in like]), len(like), self._rows)

    def _form(self, x: Tensor) -> bytes:
        if x.key not in self._forms:
            if x.op in _POINTWISE:
                self._forms[x.key] = digest(x.operation, *map(self._form, x.inputs))
            else:
                self._forms[x.key] = digest(x.stored, x.value is None, x.ndim)
        return self._forms[x.key]
