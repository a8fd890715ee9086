"""Joins features into TorchRec's `KeyedJaggedTensor`, and whole steps into its `Batch`."""

import importlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from merlin.loader.arrays.deferred import Deferred
from merlin.loader.columns import ListColumn
from merlin.loader.columns.flat import flat_names
from merlin.loader.columns.leaves import innermost
from merlin.loader.columns.marks import checked_valid_of
from merlin.loader.frameworks.torch.capture import apart_from_capture
from merlin.loader.frameworks.torch.tensors import TorchTensors
from merlin.loader.pipeline.batch_format import BatchFormat, Bundle
from merlin.loader.pipeline.transfer import to_host
from merlin.loader.schema import Schema
from merlin.loader.schema.schema import target_names

_ON_HOST = BatchFormat((), TorchTensors(torch.device("cpu")), "flat")


def to_keyed_jagged_tensor(
    features: Mapping[str, Any], keys: Sequence[str], weights: Mapping[str, str] | None = None
) -> Any:
    """The id columns `keys` as one `torchrec.KeyedJaggedTensor`, on their device.

    Args:
        features: The features of one step.
        keys: The columns of ids. Each may hold ragged lists in any layout, one id a row, or lists
            of one length. Padding and nulls are left out, as is whatever `name__mask` has as false.
        weights: For some of the keys, the column of their weights. The others' ids then weigh 1.

    Examples:
        >>> from merlin.loader.torch import Loader, to_keyed_jagged_tensor
        >>> features, _ = next(Loader({"item": [3, 1], "history": [[5, 6], []]}, 2))
        >>> to_keyed_jagged_tensor(features, ["item", "history"]).lengths().tolist()
        [1, 1, 2, 0]
    """
    return next(_keyed_jagged_tensors(features, _checked_keys(keys, weights), weights, 1))


@dataclass(frozen=True)
class TorchRecBatches:
    """Makes a bundle's steps into TorchRec's batches. The worker threads call it."""

    sparse: list[str]
    dense: list[str]
    labels: list[str]
    weights: dict[str, str]
    device: torch.device
    pin_memory: bool

    @classmethod
    def of(
        cls,
        schema: Schema,
        sparse: Sequence[str],
        dense: Sequence[str],
        weights: Mapping[str, str] | None,
        device: torch.device,
        pin_memory: bool,
    ) -> "TorchRecBatches":
        _import("torchrec.datasets.utils")
        sparse, weights = _checked_keys(sparse, weights), dict(weights or {})
        dense, labels = [dense] if isinstance(dense, str) else list(dense), target_names(schema)
        for name in (*sparse, *dense, *weights.values()):
            if name not in schema:
                raise KeyError(f"There is no column {name!r} among {schema.column_names}.")
        for name in (*dense, *labels):
            if schema[name].is_ragged or schema[name].dtype == object:
                raise TypeError(
                    f"Column {name!r} must hold as many numbers in each row, to be a dense feature "
                    "or a label. Use Padding for lists, and Categorify for strings."
                )
        pins = pin_memory and device.type == "cpu" and torch.cuda.is_available()
        return cls(sparse, dense, list(labels), weights, device, pins)

    def __call__(self, bundle: Bundle) -> Bundle:
        if not bundle.is_even:
            made = [self(bundle.copy_of(step)).finished for step in bundle.steps]
            return bundle._replace(finished=chain.from_iterable(made))
        steps, rows = len(bundle.steps), bundle.batch.num_rows
        sizes, columns = [rows // steps] * steps, self._tensors(bundle)
        dense = _side_by_side([columns[name].float() for name in self.dense], rows)
        labels = [columns[name] for name in self.labels]
        parts = (
            # Unlike views, these count writes apart, so that autograd blames no other step for one.
            torch.unsafe_split_with_sizes(dense, sizes),
            _keyed_jagged_tensors(columns, self.sparse, self.weights, steps),
            torch.unsafe_split_with_sizes(
                labels[0] if len(labels) == 1 else _side_by_side(labels, rows), sizes
            ),
        )
        batches = map(_import("torchrec.datasets.utils").Batch, *parts)
        with apart_from_capture(self.pin_memory or self.device.type == "cuda"):
            if self.pin_memory:
                return bundle._replace(finished=[batch.pin_memory() for batch in batches])
            if self.device.type != "cpu":
                moved = [batch.to(self.device) for batch in batches]
                return bundle._replace(finished=map(self._in_use, moved))
        return bundle._replace(finished=list(batches))

    def _in_use(self, batch: Any) -> Any:
        """At the hand-over, so that no later copy takes memory that the caller's stream reads."""
        if self.device.type == "cuda":
            batch.record_stream(torch.cuda.current_stream(self.device))
        return batch

    def _tensors(self, bundle: Bundle) -> dict[str, Any]:
        """The columns that are used, each with the rows of all steps."""
        masks = [f"{name}__mask" for name in self.sparse]
        names = {*self.sparse, *masks, *self.dense, *self.labels, *self.weights.values()}
        used = {name: column for name, column in bundle.batch.items() if name in names}
        for name, column in used.items():
            if isinstance(innermost(column), Deferred):
                raise ValueError(
                    f"Column {name!r} comes from a table that is being trained, and TorchRec's "
                    "batches are made ahead of the step. Look it up in the model instead."
                )
        batch = bundle.batch.with_columns(used)
        whole = Bundle(batch, range(1), [batch.num_rows], bundle.seed, [{}])
        features: dict[str, Any] = next(_ON_HOST.steps(to_host(whole)))[0]
        return features


def _import(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        error.add_note("Install TorchRec with: pip install torchrec")
        raise


def _checked_keys(keys: Sequence[str], weights: Mapping[str, str] | None) -> list[str]:
    keys = [keys] if isinstance(keys, str) else list(keys)
    if not keys or len(set(keys)) < len(keys):
        raise ValueError(f"Name at least one column of ids, and each only once; got {keys}.")
    if unknown := [key for key in weights or () if key not in keys]:
        raise ValueError(f"weights= has entries for {unknown}, which are not among the keys.")
    return keys


def _side_by_side(columns: list[torch.Tensor], rows: int) -> torch.Tensor:
    flat = [each.reshape(rows, math.prod(each.shape[1:])) for each in columns]
    return torch.cat(flat, 1) if flat else torch.empty(rows, 0)


def _keyed_jagged_tensors(
    features: Mapping[str, Any], keys: list[str], weights: Mapping[str, str] | None, steps: int
) -> Iterator[Any]:
    """One for each of `steps` equal parts of the rows."""
    make = _import("torchrec").KeyedJaggedTensor
    values, lengths = zip(*(_ids(features, key) for key in keys), strict=True)
    dtype = torch.int32 if all(each.dtype == torch.int32 for each in values) else torch.int64
    stride = len(lengths[0]) // steps
    by_step = torch.stack([each.int().view(steps, stride) for each in lengths], 1)
    # One step's counts are known without waiting for the device.
    counts = by_step.sum(2).T.tolist() if steps > 1 else [[len(each)] for each in values]

    def joined(columns: list[torch.Tensor]) -> Iterator[torch.Tensor]:
        return map(torch.cat, zip(*map(torch.split_with_sizes, columns, counts), strict=True))

    ids, all_weights = joined([each.to(dtype) for each in values]), None
    if weights:
        columns = zip(keys, values, lengths, strict=True)
        all_weights = joined([_weights(features, weights, *column) for column in columns])
    for step, length_per_key in enumerate(zip(*counts, strict=True)):
        yield make(
            keys=list(keys),
            values=next(ids),
            weights=all_weights and next(all_weights),
            lengths=by_step[step].flatten(),
            stride=stride,
            length_per_key=list(length_per_key),  # Saves TorchRec a wait for the device.
        )


def _ids(features: Mapping[str, Any], name: str) -> tuple[torch.Tensor, torch.Tensor]:
    values, lengths = _jagged(features, name, _present(features, name))
    if values.is_floating_point():
        raise TypeError(f"Column {name!r} holds {values.dtype}, but ids must be integers.")
    return values, lengths


def _present(features: Mapping[str, Any], name: str) -> Any:
    """Which of a column's ids exist, or None for all."""
    if (mask := features.get(f"{name}__mask", getattr(features.get(name), "valid", None))) is None:
        values = _parts(features, name)[0]
        try:
            valid = checked_valid_of(name, values) if isinstance(values, torch.Tensor) else None
        except ValueError as error:
            raise ValueError(f"Column {name!r}: {error}") from None
        mask = None if valid is None or valid.all() else torch.tensor(valid, device=values.device)
    return mask


def _weights(
    features: Mapping[str, Any],
    names: Mapping[str, str],
    key: str,
    ids: torch.Tensor,
    lengths: torch.Tensor,
) -> torch.Tensor:
    if key not in names:
        return torch.ones(len(ids), device=ids.device)
    values, counts = _jagged(features, names[key], _present(features, key))
    if not torch.equal(counts.long(), lengths.long()):
        raise ValueError(f"Column {names[key]!r} must hold one weight for each id in {key!r}.")
    return values.float()


def _jagged(features: Mapping[str, Any], name: str, mask: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The values of all rows, and how many each row has."""
    values, offsets = _parts(features, name)
    if not isinstance(values, torch.Tensor) or values.ndim > (2 if offsets is None else 1):
        raise TypeError(f"Column {name!r} must hold a number, or one list of numbers, in each row.")
    if mask is not None and mask.shape == values.shape:
        if offsets is None:
            return values[mask], mask.sum(1) if mask.ndim > 1 else mask.long()
        return values[mask], torch.nn.functional.pad(mask.cumsum(0), (1, 0))[offsets].diff()
    if offsets is not None:
        return values, offsets.diff()
    width = values.shape[1] if values.ndim == 2 else 1
    return values.flatten(), torch.full((len(values),), width, device=values.device)


def _parts(features: Mapping[str, Any], name: str) -> tuple[Any, Any]:
    values, offsets, deeper = flat_names(name, 2)
    if values in features and offsets in features:
        return None if deeper in features else features[values], features[offsets]
    if name not in features:
        raise KeyError(f"There is no column {name!r} among the features {list(features)}.")
    column = features[name]
    if isinstance(column, ListColumn):
        return column.values, column.offsets
    if getattr(column, "is_nested", False):
        return column.values(), column.offsets()
    return column, None
