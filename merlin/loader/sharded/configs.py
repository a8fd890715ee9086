"""What the tables are and which features read them, apart from where they live."""

from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from merlin.loader.arguments import check_choice, check_integer
from merlin.loader.kernels.route import COMBINERS
from merlin.loader.sharded.ids import TableIds
from merlin.loader.sharded.optimizers import Optimizer

SHARDINGS = ("auto", "mod", "div", "table")
CUT_OF_VERSION_0_1 = {"keep": "first", "count_padding": True}
"""What a stored `FeatureConfig` that lacks these arguments did."""


@dataclass(frozen=True, eq=False)
class TableConfig:
    """A float32 table of `vocabulary_size` rows and `dim` columns.

    Args:
        name: names the table in checkpoints and errors, and seeds its default initial values.
        vocabulary_size: the number of rows, if features hold row numbers. With `ids` it follows.
        dim: the size of each vector.
        ids: the id of each row: integers or strings, as a `Vocabulary`, an array, a list or the
            path of a file. Features then hold raw ids, and checkpoints match rows by id.
        unknown_row: whether ids that are not in `ids` share one more row, the last. If not, they
            are absent.
        trainable: false freezes the table, whatever the optimizers are.
        combiner: how a bag of ids is pooled: "sum", "mean" or "sqrtn".
        initializer: a `(vocabulary_size, dim)` array, a number, or a function from an array of
            row numbers to those rows. By default normal, with deviation 1/√dim, cut at twice that,
            and the same for an id whichever row it has.
        sharding: "mod" (row r on shard r % n), "div" (contiguous), "table" (whole, on one shard)
            or "auto" (balances bytes).
        optimizer: overrides the optimizer that the tables share.
        max_ids_per_partition: the most ids that one slice of a batch may send to one shard. It
            fixes the shape of the routed buffers.
        allow_id_dropping: overrides the setting that the tables share.

    Examples:
        >>> from merlin.loader.sharded import FeatureConfig, ShardedEmbedding, TableConfig
        >>> video = TableConfig("video", vocabulary_size=10, dim=2, combiner="sum", initializer=1)
        >>> ShardedEmbedding([FeatureConfig("watched", video)]).lookup({"watched": [[3, 7]]})
        {'watched': array([[2., 2.]], dtype=float32)}
        >>> TableConfig("city", dim=8, ids=["Lima", "Oslo"]).vocabulary_size
        3
    """

    name: str
    vocabulary_size: int = None  # type: ignore[assignment]
    dim: int = None  # type: ignore[assignment]
    _: KW_ONLY
    ids: Any = field(default=None, repr=False)
    unknown_row: bool = True
    trainable: bool = True
    combiner: str = "mean"
    initializer: Any = field(default=None, repr=False)
    sharding: str = "auto"
    optimizer: Optimizer | None = None
    max_ids_per_partition: int | None = None
    allow_id_dropping: bool | None = None

    table_ids: ClassVar[TableIds | None] = None  # Not an argument: `ids`, with their index.

    def __post_init__(self) -> None:
        owner = _named("Table", self.name)
        for name in ("unknown_row", "trainable"):
            check_choice(f"{owner}: {name}", getattr(self, name), (False, True))
        if self.dim is None or (self.ids is None and self.vocabulary_size is None):
            raise TypeError(f"{owner} needs dim=, and either vocabulary_size= or ids=.")
        if self.ids is not None:
            self._index_ids(owner)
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
            if shape not in [(rows, self.dim) for rows in self.row_counts]:
                raise ValueError(
                    f"{owner}: initializer must be a number, a function of row numbers or an array "
                    f"of shape {(self.vocabulary_size, self.dim)}, got "
                    f"{f'shape {shape}' if shape else repr(given)}."
                )

    @property
    def row_counts(self) -> list[int]:
        """How many rows an array of the table's values may have: it may lack the unknown row."""
        size = self.vocabulary_size
        return [size, size - 1] if self.ids is not None and self.unknown_row else [size]

    def _index_ids(self, owner: str) -> None:
        ids = TableIds(self.ids, bool(self.unknown_row), f"{owner}: ids")
        if not (size := len(ids) + ids.unknown_row):
            raise ValueError(f"{owner} would have no rows: ids is empty, and unknown_row is false.")
        if self.vocabulary_size not in (None, size):
            raise ValueError(
                f"{owner}: vocabulary_size follows from ids, and is {size}, not "
                f"{self.vocabulary_size}. Leave it out, or pass None."
            )
        vars(self).update(ids=ids.values, table_ids=ids, vocabulary_size=size)


@dataclass(frozen=True)
class FeatureConfig:
    """An input that is looked up in a table. Its last axis of ids is pooled.

    Args:
        name: the key of its ids in the inputs, and of its vectors in the activations.
        table: features that are given the same object share the table.
        max_sequence_length: keep the first axis after the batch, cut or padded with zeros to this.
        keep: which end of a longer list stays: "first" or "last". By default `Preprocess` keeps
            the newest items of a history and the first of other lists. Elsewhere it is an error.
        count_padding: whether the padding before a list's first id counts towards that length.

    Examples:
        >>> from merlin.loader.sharded import FeatureConfig, ShardedEmbedding, TableConfig
        >>> liked = FeatureConfig("liked", TableConfig("video", 10, 4), max_sequence_length=3)
        >>> ShardedEmbedding([liked]).lookup({"liked": [[1], [2, 5]]})["liked"].shape
        (2, 3, 4)
    """

    name: str
    table: TableConfig
    max_sequence_length: int | None = None
    _: KW_ONLY
    keep: str | None = None
    count_padding: bool = False

    def __post_init__(self) -> None:
        owner = _named("Feature", self.name)
        if not isinstance(self.table, TableConfig):
            raise TypeError(f"{owner}: table must be a TableConfig, got {self.table!r}.")
        check_choice(f"{owner}: keep", self.keep, (None, "first", "last"))
        check_choice(f"{owner}: count_padding", self.count_padding, (False, True))
        if self.max_sequence_length is not None:  # TensorFlow writes "no sequence" as 0.
            length = check_integer(f"{owner}: max_sequence_length", self.max_sequence_length, 0)
            object.__setattr__(self, "max_sequence_length", length or None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(CUT_OF_VERSION_0_1 | state)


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
