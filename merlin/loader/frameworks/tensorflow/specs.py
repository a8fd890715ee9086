"""The type specs that tf.data needs before it has seen an element."""

from typing import Any

import tensorflow as tf

from merlin.loader.columns.flat import flat_names
from merlin.loader.schema import ColumnSchema, Schema
from merlin.loader.schema.schema import target_names


def of_step(schema: Schema, lists: str | None, rows: int | None) -> tuple[dict[str, Any], Any]:
    """The specs of `(features, targets)`. A list that is not flat is a `RaggedTensor`."""
    features: dict[str, Any] = {}
    targets = {name: _of_column(schema[name], rows) for name in target_names(schema)}
    for column in schema.excluding_by_name(list(targets)):
        spec = _of_column(column, rows)
        if lists == "flat" and isinstance(spec, tf.RaggedTensorSpec):
            values, outer, *deeper = flat_names(column.name, spec.ragged_rank)
            features[values] = tf.TensorSpec(spec.shape[spec.ragged_rank :], spec.dtype)
            features[outer] = tf.TensorSpec([rows and rows + 1], tf.int64)
            features.update(dict.fromkeys(deeper, tf.TensorSpec([None], tf.int64)))
        else:
            features[column.name] = spec
    return features, targets if len(targets) > 1 else next(iter(targets.values()), None)


def of_value(value: Any) -> Any:
    """The spec of `value`, for any number of rows."""
    return _with_shape(tf.type_spec_from_value(value), [None, *value.shape[1:]][: value.shape.rank])


def of_samples(samples: list[Any]) -> Any:
    """The specs that fit all of these structures of tensors."""

    def common(*values: Any) -> Any:
        first, *others = map(of_value, values)
        return first.most_specific_common_supertype(others)

    return tf.nest.map_structure(common, *samples)


def fits(specs: Any, value: Any) -> bool:
    try:
        answers = tf.nest.map_structure(
            lambda spec, each: spec.is_compatible_with(each), specs, value
        )
    except ValueError:  # They differ in structure.
        return False
    return all(tf.nest.flatten(answers))


def loosened(specs: Any, others: Any) -> Any:
    """`specs`, with the sizes that `others` leaves open left open too."""

    def loosen(spec: Any, other: Any) -> Any:
        return _with_shape(spec, spec.shape.most_specific_compatible_shape(other.shape))

    return tf.nest.map_structure(loosen, specs, others)


def _of_column(column: ColumnSchema, rows: int | None) -> Any:
    dtype = tf.string if column.dtype == object else tf.as_dtype(column.dtype)
    shape, depth = (rows, *column.shape[1:]), column.shape[1:].count(None)
    return tf.RaggedTensorSpec(shape, dtype, depth) if depth else tf.TensorSpec(shape, dtype)


def _with_shape(spec: Any, shape: Any) -> Any:
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)
