"""What the tables are and which features read them, apart from where they live."""

from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from merlin.loader.arguments import check_choice, check_integer
from merlin.loader.kernels.route import COMBINERS
from merlin.loader.sharded.optimizers import Optimizer

SHARDINGS = ("auto", "mod", "div", "table")


@dataclass(frozen=True, eq=False)
class TableConfig:
    """A float32 table of `vocabulary_size` rows and `dim` columns.

    Args:
        combiner: how a bag of ids is pooled: "sum", "mean" or "sqrtn".
        initializer: a `(vocabulary_size, dim)` array, a number, or a function from an array of
            row numbers to those rows. By default normal, with deviation 1/√dim, cut at twice that.
        sharding: "mod" (row r on shard r % n), "div" (contiguous), "table" (whole, on one shard)
            or "auto" (balances bytes).
        optimizer: overrides the optimizer that the tables share.
        max_ids_per_partition: the most ids that one slice of a batch may send to one shard. It
            fixes the shape of the routed buffers.
        allow_id_dropping: overrides the setting that the tables share.
    """

    name: str
    vocabulary_size: int
    dim: int
    _: KW_ONLY
    combiner: str = "mean"
    initializer: Any = field(default=None, repr=False)
    sharding: str = "auto"
    optimizer: Optimizer | None = None
    max_ids_per_partition: int | None = None
    allow_id_dropping: bool | None = None

    def __post_init__(self) -> None:
        owner = _named("Table", self.name)
        optional = [] if self.max_ids_per_partition is None else ["max_ids_per_partition"]
        for name in ("vocabulary_size", "dim", *optional):
            value = check_integer(f"{owner}: {name}", getattr(self, name), 1)
            object.__setattr__(self, name, value)
        for name, allowed in (("combiner", COMBINERS), ("sharding", SHARDINGS)):
            check_choice(f"{owner}: {name}", getattr(self, name), allowed)
        check_optimizer(self.optimizer)
        given = self.initializer
        if type(given).__module__.startswith(("keras.", "tensorflow.")) and callable(given):
            raise TypeError(
                f"{owner}: an initializer is a function of row numbers, but {given!r} takes a "
                "shape. Pass an array, or lambda rows: initializer((len(rows), dim))."
            )
        if not (given is None or callable(given) or isinstance(given, Real)):
            shape = tuple(given.shape if hasattr(given, "shape") else np.shape(given))
            if shape != (self.vocabulary_size, self.dim):
                raise ValueError(
                    f"{owner}: initializer must be a number, a function of row numbers or an array "
                    f"of shape {(self.vocabulary_size, self.dim)}, got "
                    f"{f'shape {shape}' if shape else repr(given)}."
                )


@dataclass(frozen=True)
class FeatureConfig:
    """An input that is looked up in `table`.

    Its last axis of ids is pooled. With `max_sequence_length=L`, its first axis after the batch
    is instead kept, cut or padded with zeros to L.
    """

    name: str
    table: TableConfig
    max_sequence_length: int | None = None

    def __post_init__(self) -> None:
        owner = _named("Feature", self.name)
        if not isinstance(self.table, TableConfig):
            raise TypeError(f"{owner}: table must be a TableConfig, got {self.table!r}.")
        if self.max_sequence_length is not None:  # TensorFlow writes "no sequence" as 0.
            length = check_integer(f"{owner}: max_sequence_length", self.max_sequence_length, 0)
            object.__setattr__(self, "max_sequence_length", length or None)


def check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(
            "optimizer must be an SGD, Adagrad, Adam or FTRL from merlin.loader.sharded, or None; "
            f"got {optimizer!r}."
        )


def _named(kind: str, name: object) -> str:
    if not isinstance(name, str) or not name:
        raise TypeError(f"A {kind.lower()}'s first argument is its name, got {name!r}.")
    return f"{kind} {name!r}"
