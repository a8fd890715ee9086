"""Vectors that Spark and Ray store in forms of their own, which Arrow takes for other things."""

import json
import warnings

import numpy as np
import pyarrow as pa

from merlin.loader.errors import AmbiguousDataWarning

MAX_EXPANDED = 1024
"""A longer sparse vector stays sparse: a row group of them could outgrow any memory."""

VECTOR_MEMBERS = ("type", "size", "indices", "values")
_RAY_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")


def is_spark_vector(kind: pa.DataType) -> bool:
    return (
        pa.types.is_struct(kind)
        and tuple(member.name for member in kind) == VECTOR_MEMBERS
        and kind[0].type == pa.int8()
        and all(isinstance(kind[at].type, pa.ListType | pa.LargeListType) for at in (2, 3))
    )


def spark_lists(vectors: pa.StructArray, member: str) -> pa.Array:
    """The member "values" with the zeros of sparse vectors put in, or "indices" to match."""
    kinds, sizes, indices, values = vectors.flatten()
    sparse, sizes = kinds.fill_null(1).to_numpy() == 0, sizes.fill_null(0).to_numpy()
    stored = values if member == "values" else indices
    if not (sparse := sparse & (sizes <= MAX_EXPANDED)).any():
        return stored
    offsets = np.concatenate([[0], np.cumsum(sizes[sparse], dtype=np.int64)])
    indices, values = indices.filter(sparse), values.filter(sparse)
    counts, places = _lengths(indices), indices.flatten().fill_null(-1).to_numpy()
    if (counts != _lengths(values)).any() or not (
        (places >= 0) & (places < np.repeat(sizes[sparse], counts))
    ).all():
        raise ValueError("A sparse vector's indices do not fit its size or its values. Mend it.")
    if member == "values":
        items = np.zeros(offsets[-1], values.type.value_type.to_pandas_dtype())
        items[np.repeat(offsets[:-1], counts) + places] = values.flatten()
    else:
        items = np.arange(offsets[-1]) - np.repeat(offsets[:-1], sizes[sparse])
    kind = pa.large_list(stored.type.value_type)
    filled = pa.LargeListArray.from_arrays(offsets, pa.array(items, kind.value_type))
    rows = np.where(sparse, len(vectors) + np.cumsum(sparse) - 1, np.arange(len(vectors)))
    return pa.concat_arrays([stored.cast(kind), filled]).take(rows)


def ray_shape(column: pa.Field) -> tuple[int, ...] | None:
    """The shape of each row, if `column` is one of Ray's, which stores a tensor as a flat list."""
    if getattr(column.type, "extension_name", None) in _RAY_TENSORS:  # Ray has been imported.
        return tuple(column.type.shape)
    notes = column.metadata or {}
    if notes.get(b"ARROW:extension:name", b"").decode(errors="replace") not in _RAY_TENSORS:
        return None
    try:
        return tuple(map(int, json.loads(notes[b"ARROW:extension:metadata"])))
    except (KeyError, TypeError, ValueError):
        warnings.warn(
            f"Ray stored the shape of column {column.name!r} as a pickle, which is never loaded, "
            "so its tensors are read as flat lists. Reshape them, or write them with a newer Ray.",
            AmbiguousDataWarning,
            stacklevel=2,
        )
        return None


def _lengths(lists: pa.Array) -> np.typing.NDArray[np.int64]:
    return np.asarray(lists.value_lengths().fill_null(0), np.int64)
