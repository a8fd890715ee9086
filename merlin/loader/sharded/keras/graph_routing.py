"""Routes plain ids with a graph's own operations, so that an exported model needs no Python.

It gives what `routing/` gives on the host. No shape depends on an id, since JAX allows none that
does: every id has an entry, and one that is absent is marked so.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import keras
from keras import ops

from merlin.loader.arrays import Tensor
from merlin.loader.columns.flat import ROW_MASK
from merlin.loader.columns.marks import copy_with_padding, padding_in_copies
from merlin.loader.sharded.keras.inputs import find
from merlin.loader.sharded.keras.tables import is_exporting
from merlin.loader.sharded.layouts import Layout
from merlin.loader.sharded.routing.router import Router, TableRouting, Weights
from merlin.loader.sharded.routing.sequences import too_long

_EXACT_FLOATS = 2**24


class Entries(NamedTuple):
    """One table's lookup: `pooled[bags[i]] += weights[i] * vector of keys[i]`.

    A key is `shard * layout.height + row`, or -1 for no row. A sample's bags are those of the
    table's features side by side.
    """

    keys: Tensor
    bags: Tensor
    weights: Tensor


class Items(NamedTuple):
    """An input of any kind as 1-D `values`, with the int32 index of each along every axis.

    An axis has a size, or if it is ragged, a 1-D tensor of its lists' lengths. `dense_shape`
    is that of the innermost values, before they were made 1-D.
    """

    values: Tensor
    places: list[Tensor]
    sizes: list[Any]
    dense_shape: list[Any]


class Fault(NamedTuple):
    """An error to raise if `found` holds. `example` goes between `before` and `after`."""

    found: Tensor
    before: str
    example: Tensor = None
    after: str = ""


class Graph(Protocol):
    """The few steps in which the backends differ."""

    @property
    def integer(self) -> str:
        """The widest signed type."""

    def unpack(self, value: Any) -> Items | tuple[Tensor, list[Tensor]]:
        """A sparse tensor's items, or else a tensor's dense values and its offsets, if any."""

    def search(self, table: TableRouting, ids: Tensor) -> Tensor:
        """The row of each string or `integer`, or -1. An unsigned id is given by its bits."""

    def checked(self, weights: Tensor, faults: Sequence[Fault]) -> Tensor:
        """`weights`, unless one of the faults is found when the graph runs."""


def route(
    graph: Graph, router: Router, inputs: Mapping[str, Any], weights: Weights, names: Sequence[str]
) -> tuple[dict[str, Tensor], dict[str, Entries]]:
    """For each feature an empty tensor with its bags' shape, and for each table its entries."""
    shapes, tables, batch = {}, {}, None
    for table in router.tables:
        features = [
            _Feature(graph, table, name, length, inputs, (weights or {}).get(name))
            for name, length in table.features
            if name in names
        ]
        for feature in features:
            batch = feature.batch if batch is None else batch
            feature.refuse(feature.batch != batch, "the features must have as many rows each.")
            shapes[feature.name] = ops.zeros((batch, *feature.shape, 0), "float32")
        if features:
            tables[table.name] = _join(graph, table, features, router.slices)
    return shapes, tables


class _Feature:
    """For each id: its row or -1, its weight, its sample, and its bag among those of the sample."""

    def __init__(
        self,
        graph: Graph,
        table: TableRouting,
        name: str,
        length: int | None,
        inputs: Mapping[str, Any],
        weights: Any,
    ) -> None:
        self._graph, self._table, self._inputs, self.name = graph, table, inputs, name
        self._subject, self.faults = f"Feature {name!r} of table {table.name!r}: ", list[Fault]()
        ids = self._items(*find(inputs, name))
        self.batch, self.samples = ids.sizes[0], ids.places[0]
        present = self._present(ids)
        rows, is_id = self._rows(ids.values, present)
        if weights is not None and length and len(ids.places) < 3:
            self.refuse(True, "a sequence is not pooled, so it takes no weights.")
        self.weights = self._weights(weights, ids, rows >= 0)

        places, sizes = ids.places[1:-1], ids.sizes[1:-1]
        if length:  # With one axis or none, each id is a bag of its own.
            first = ids.places[1] if len(ids.places) > 1 else self.samples * 0
            if len(ids.places) > 1:
                first -= ops.take(self._first_kept(ids, is_id, length), self.samples)
            places, sizes = [first, *places[1:]], [length, *sizes[1:]]
            rows = ops.where((first >= 0) & (first < length), rows, -1)
        self.rows, self.shape, self.bags = rows, list(map(self._size, sizes)), self.samples * 0
        for place, size in zip(places, self.shape, strict=True):
            self.bags = self.bags * size + place

    def refuse(self, found: Any, before: str, example: Tensor = None, after: str = "") -> None:
        if found is True:
            raise ValueError(self._subject + before)
        if found is not False:
            self.faults.append(Fault(found, self._subject + before, example, after))

    def _items(self, tensor: Any, offsets: list[Tensor]) -> Items:
        unpacked = self._graph.unpack(tensor)
        if isinstance(unpacked, Items):
            return unpacked
        dense, offsets = unpacked[0], offsets + unpacked[1]
        if not len(dense.shape):
            self.refuse(True, "its inputs need an axis for the batch.")
        values, (count, *sizes) = ops.reshape(dense, [-1]), ops.shape(dense)
        index, places = ops.arange(ops.shape(values)[0], dtype="int32"), list[Tensor]()
        for size in reversed(sizes):
            index, places = index // size, [index % size, *places]
        for level in (ops.cast(each, "int32") for each in reversed(offsets)):
            lengths = level[1:] - level[:-1]
            wrong = (level[0] != 0) | (level[-1] != count) | ops.any(lengths < 0)
            self.refuse(wrong, "offsets must rise from 0 to the number of values.")
            count = ops.shape(lengths)[0]
            lists = ops.clip(_search(level, index, "right") - 1, 0, count - 1)
            index, places = lists, [index - ops.take(level, lists), *places]
            sizes.insert(0, lengths)
        return Items(values, [index, *places], [count, *sizes], list(ops.shape(dense)))

    def _size(self, size: Any) -> Any:
        """Of an axis of bags, whose lists must all be empty or of one length."""
        if not len(getattr(size, "shape", ())):
            return size
        message = "give every row the same number of lists of ids, or set max_sequence_length."
        longest = ops.max(ops.pad(size, [(0, 1)]))
        self.refuse(keras.backend.backend() == "jax", f"its lists of lists are ragged: {message}")
        self.refuse(ops.any((size != 0) & (size != longest)), message)
        return longest

    def _first_kept(self, ids: Items, is_id: Tensor, length: int) -> Tensor:
        """See `first_kept`."""
        (keep, counts_padding), width = self._table.cut_of(self.name), ids.sizes[1]
        skips_padding = not counts_padding and len(ids.dense_shape) == len(ids.sizes)
        if (keep == "first" and not skips_padding) or (isinstance(width, int) and width <= length):
            return ops.zeros((self.batch,), "int32")

        def most(values: Tensor) -> Tensor:
            values = ops.where(is_id, values, 0)
            return ops.maximum(ops.segment_max(values, self.samples, self.batch), 0)

        excess = most(ids.places[1] + 1 - length)
        padding = width - most(width - ids.places[1]) if skips_padding else 0
        if keep is None:
            self.refuse(ops.any(excess > padding), too_long(length))
        return excess if keep == "last" else ops.minimum(excess, padding)

    def _check_padding(self, ids: Items) -> None:
        """No mark of a loader's reaches a graph."""
        shape = tuple(size if isinstance(size, int) else None for size in ids.dense_shape)
        padding = padding_in_copies(self.name, shape)
        if padding is not None and keras.backend.is_int_dtype(ids.values.dtype):
            is_end = (ids.places[1] == 0) | (ids.places[1] == ids.sizes[1] - 1)
            message = f"{copy_with_padding(padding)} Preprocess, or padding with -1, needs none."
            self.refuse(ops.any(is_end & (ids.values == padding)), message)

    def _present(self, ids: Items) -> Tensor:
        present = self.samples >= 0
        if (mask := self._inputs.get(f"{self.name}__mask")) is not None:
            given, message = self._items(mask, []), f"{self.name}__mask must have the ids' shape."
            self.refuse(len(given.dense_shape) > len(ids.dense_shape), message)
            for own, size in zip(given.dense_shape, ids.dense_shape, strict=False):
                self.refuse(own != size, message)
            repeats = math.prod(ids.dense_shape[len(given.dense_shape) :])
            items = ops.arange(ops.shape(present)[0], dtype="int32") // repeats
            present = ops.take(ops.cast(given.values, "bool"), items)
        elif len(ids.sizes) == len(ids.dense_shape) == 2 and not is_exporting():
            self._check_padding(ids)
        if (mask := self._inputs.get(ROW_MASK)) is not None:
            self.refuse(ops.shape(mask)[0] != self.batch, f"{ROW_MASK} has another number of rows.")
            present &= ops.take(ops.cast(mask, "bool"), self.samples)
        return present

    def _rows(self, values: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """The row of each id, and whether it is an id at all, and no padding."""
        table, dtype = self._table, keras.backend.standardize_dtype(values.dtype)
        wants_text = table.ids is not None and table.ids.are_strings
        if wants_text != (dtype == "string"):
            # Not at once, since Keras rebuilds a saved model by calling it on floats.
            kind = "strings" if wants_text else "integers"
            message = f"ids must be {kind}, got {dtype}. To export, give an input_signature."
            self.refuse(is_exporting() or ops.any(present), message)
            return ops.cast(self.samples * 0 - 1, self._graph.integer), present
        ids = values if wants_text else ops.cast(values, self._graph.integer)
        if keras.backend.is_float_dtype(dtype):  # As in the signature that Keras guesses.
            exact = (ops.round(values) == values) & (ops.abs(values) < _EXACT_FLOATS)
            self.refuse(
                ops.any(present & ~exact)
                if is_exporting() and dtype == "float32"
                else ops.any(present),
                f"ids must be integers, got {dtype}. Give keras.Input or input_signature a dtype.",
            )
        is_unsigned = dtype.startswith("uint")
        if table.ids is None:
            wrong = present & ((ids >= table.layout.size) | ((ids < 0) & is_unsigned))
            after = f"] are out of range for a table of {table.layout.size} rows."
            example = ops.max(ops.pad(ops.where(wrong, ids, 0), [(0, 1)]))
            self.refuse(ops.any(wrong), "ids [", example, f"{after} Give the table its ids=.")
            return ops.where(present & ~wrong & (ids >= 0), ids, -1), present & (ids >= 0)
        rows = self._graph.search(table, ids)
        if not wants_text:
            if is_unsigned != (table.ids.values.dtype.kind == "u"):  # Equal bits, unequal ids.
                rows = ops.where(ids < 0, -1, rows)
            present &= (rows >= 0) | (ids != -1) | is_unsigned
        unknown = len(table.ids) if table.ids.unknown_row else -1
        return ops.where(present, ops.where(rows < 0, unknown, rows), -1), present

    def _weights(self, given: Any, ids: Items, used: Tensor) -> Tensor:
        if given is None:
            return ops.cast(used, "float32")
        items = self._items(*(find(self._inputs, given) if isinstance(given, str) else (given, [])))
        message = "weights must have the shape and list lengths of the ids."
        self.refuse(len(items.places) != len(ids.places), message)
        self.refuse(ops.shape(items.values)[0] != ops.shape(used)[0], message)
        self.refuse(ops.any(ops.stack(items.places) != ops.stack(ids.places)), message)
        weights = ops.where(used, ops.stop_gradient(ops.cast(items.values, "float32")), 0)
        message = "some ids have a weight that is NaN or infinite. Fill those in."
        self.refuse(~ops.all(ops.isfinite(weights)), message)
        return weights


def _join(graph: Graph, table: TableRouting, features: list[_Feature], slices: int) -> Entries:
    batch, width = features[0].batch, sum(math.prod(each.shape) for each in features)
    parts, start = [], 0
    for each in features:
        parts.append(
            (each.rows, each.samples * width + start + each.bags, each.weights, each.samples)
        )
        start += math.prod(each.shape)
    rows, bags, weights, samples = (
        ops.concatenate(list(each)) for each in zip(*parts, strict=True)
    )
    used = rows >= 0
    weights = graph.checked(
        ops.where(used, weights, 0), [f for each in features for f in each.faults]
    )
    bags = ops.where(used, bags, 0)
    if table.combiner != "sum":
        terms = weights if table.combiner == "mean" else weights * weights
        totals = ops.take(ops.segment_sum(terms, bags, batch * width + 1), bags)
        weights = ops.divide_no_nan(weights, totals if table.combiner == "mean" else totals**0.5)
    shards, rows = _locate(table.layout, ops.maximum(rows, 0))
    if table.may_drop and table.capacity:
        sources = samples // ((batch + slices - 1) // slices)
        partitions = ops.where(used, sources * table.layout.shards + ops.cast(shards, "int32"), -1)
        used &= _count_before(partitions) < table.capacity
    return Entries(ops.where(used, shards * table.layout.height + rows, -1), bags, weights)


def _locate(layout: Layout, rows: Tensor) -> tuple[Tensor, Tensor]:
    """`layout.locate`, for tensors."""
    if layout.kind == "mod":
        return rows % layout.shards, rows // layout.shards
    if layout.kind == "table":
        return rows * 0 + layout.owner, rows
    short, longer = divmod(layout.size, layout.shards)
    shards = ops.maximum(rows // (short + 1), (rows - longer) // max(short, 1))
    return shards, rows - shards * short - ops.minimum(shards, longer)


def _count_before(values: Tensor) -> Tensor:
    """For each value, how many equal ones come before it."""
    order = ops.argsort(values)
    ordered = ops.take(values, order)
    counts = ops.arange(ops.shape(order)[0], dtype="int32") - _search(ordered, ordered, "left")
    return ops.take(counts, ops.argsort(order))


def _search(ordered: Tensor, values: Tensor, side: str) -> Tensor:
    return ops.cast(ops.searchsorted(ordered, values, side), "int32")
