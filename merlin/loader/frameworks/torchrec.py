"""Joins features into TorchRec's `KeyedJaggedTensor`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from merlin.loader.columns import ListColumn
from merlin.loader.columns.flat import flat_names


def to_keyed_jagged_tensor(
    features: Mapping[str, Any], keys: Sequence[str], weights: Mapping[str, str] | None = None
) -> Any:
    """The id columns `keys` as one `torchrec.KeyedJaggedTensor`, on their device.

    A column may hold ragged lists in any layout, one id a row, or lists of one length, from which
    the padding is left out if there is a `name__mask`. `weights` names the column of weights for
    some of the keys; the ids of the others weigh 1.
    """
    try:
        from torchrec import KeyedJaggedTensor
    except ModuleNotFoundError as error:
        error.add_note("Install TorchRec with: pip install torchrec")
        raise
    keys = [keys] if isinstance(keys, str) else list(keys)
    if not keys or len(set(keys)) < len(keys):
        raise ValueError(f"keys must name at least one column, and each only once, got {keys}.")
    if unknown := [key for key in weights or () if key not in keys]:
        raise ValueError(f"weights= has entries for {unknown}, which are not among the keys.")
    values, lengths = zip(*(_ids(features, key) for key in keys), strict=True)
    dtype = torch.int32 if all(each.dtype == torch.int32 for each in values) else torch.int64
    all_weights = None
    if weights:
        columns = zip(keys, values, lengths, strict=True)
        all_weights = torch.cat([_weights(features, weights, *column) for column in columns])
    return KeyedJaggedTensor(
        keys=keys,
        values=torch.cat([each.to(dtype) for each in values]),
        weights=all_weights,
        lengths=torch.cat(lengths).int(),
        stride=len(lengths[0]),
        length_per_key=[len(each) for each in values],  # Saves TorchRec a wait for the device.
    )


def _ids(features: Mapping[str, Any], name: str) -> tuple[torch.Tensor, torch.Tensor]:
    values, lengths = _jagged(features, name, features.get(f"{name}__mask"))
    if values.is_floating_point():
        raise TypeError(f"Column {name!r} holds {values.dtype}, but ids must be integers.")
    return values, lengths


def _weights(
    features: Mapping[str, Any],
    names: Mapping[str, str],
    key: str,
    ids: torch.Tensor,
    lengths: torch.Tensor,
) -> torch.Tensor:
    if key not in names:
        return torch.ones(len(ids), device=ids.device)
    values, counts = _jagged(features, names[key], features.get(f"{key}__mask"))
    if not torch.equal(counts, lengths):
        raise ValueError(f"Column {names[key]!r} must hold one weight for each id in {key!r}.")
    return values.float()


def _jagged(features: Mapping[str, Any], name: str, mask: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The values of all rows, and how many each row has."""
    values, offsets = _parts(features, name)
    if not isinstance(values, torch.Tensor) or values.ndim > (2 if offsets is None else 1):
        raise TypeError(f"Column {name!r} must hold a number, or one list of numbers, in each row.")
    if offsets is not None:
        return values, offsets.diff()
    if mask is not None and mask.shape == values.shape and values.ndim == 2:
        return values[mask], mask.sum(1)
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
