"""Puts a user's ONNX model behind a workflow, so that one graph goes from a request to a score."""

import os
from collections.abc import Mapping
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper, version_converter
from onnx.compose import add_prefix

from merlin.loader.columns.flat import flat_names
from merlin.loader.export.tensor import Tensor, onnx_type
from merlin.loader.export.writing import OPSET, Draft
from merlin.loader.program import Program
from merlin.loader.schema.shapes import held_shape

_PREFIX = "model/"


def load_model(model: Any) -> onnx.ModelProto:
    """In a version of the standard that has our operators."""
    if isinstance(model, str | os.PathLike):
        try:
            model = onnx.load(path := os.fspath(model))
        except DecodeError:
            raise ValueError(f"{path} is not an ONNX model.") from None
    model = getattr(model, "model_proto", model)  # What `torch.onnx.export` returns.
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(
            f"model is an ONNX model or its path, got a {type(model).__name__}. Export it first, "
            "as with torch.onnx.export."
        )
    if not inputs_of(model):
        raise ValueError("The model has no inputs, so it cannot follow the workflow.")
    if any(one.domain in ("", "ai.onnx") and one.version < OPSET for one in model.opset_import):
        try:
            return version_converter.convert_version(model, OPSET)
        except (RuntimeError, version_converter.ConvertError) as error:
            raise ValueError(f"Export the model with an opset of {OPSET} or later.") from error
    return model


def read_by(model: onnx.ModelProto, program: Program) -> tuple[str, ...]:
    """The outputs of `program` that `model` takes."""
    columns = {
        flat: column.name
        for column in program.output_schema
        for flat in flat_names(column.name, held_shape(column.shape).count(None) - 1)
    }
    _check_names(model, columns)
    return tuple(dict.fromkeys(columns[each.name] for each in inputs_of(model)))


def feed(draft: Draft, outputs: Mapping[str, Tensor], model: onnx.ModelProto) -> None:
    """Add `model` to `draft`, with `outputs` as its inputs."""
    _check_names(model, outputs)
    for each in inputs_of(model):
        _check_type(each, outputs[each.name])
        draft.assign(_PREFIX + each.name, outputs[each.name])
    # Its names may be those of the request's columns.
    graph = add_prefix(model, _PREFIX, rename_functions=False).graph
    draft.graph.node.extend(graph.node)
    draft.graph.sparse_initializer.extend(graph.sparse_initializer)
    for proto in graph.initializer:
        if proto.data_type in (proto.FLOAT, proto.FLOAT16, proto.DOUBLE, proto.INT8, proto.UINT8):
            draft.add_array(proto.name, numpy_helper.to_array(proto))  # Weights may go beside it.
        else:
            draft.graph.initializer.append(proto)
    for inner in graph.output:
        name = draft.output_name(inner.name.removeprefix(_PREFIX))
        draft.graph.node.append(helper.make_node("Identity", [inner.name], [name]))
        draft.graph.output.add(name=name, type=inner.type)
    draft.model.functions.extend(model.functions)
    draft.model.ir_version = max(draft.model.ir_version, model.ir_version)
    for opset in model.opset_import:
        draft.use_opset("" if opset.domain == "ai.onnx" else opset.domain, opset.version)


def inputs_of(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    weights = {each.name for each in model.graph.initializer}
    return [each for each in model.graph.input if each.name not in weights]


def _check_names(model: onnx.ModelProto, outputs: Mapping[str, object]) -> None:
    if lacking := [each.name for each in inputs_of(model) if each.name not in outputs]:
        raise ValueError(
            f"The model takes {lacking}, but the workflow gives {list(outputs)}. Name its inputs "
            "after those, as with torch.onnx.export(input_names=)."
        )


def _check_type(taken: onnx.ValueInfoProto, given: Tensor) -> None:
    kind, name = taken.type.tensor_type, taken.name
    if kind.elem_type != onnx_type(given.dtype):
        raise TypeError(
            f"The model takes {name!r} as {helper.tensor_dtype_to_np_dtype(kind.elem_type)}, but "
            f"the workflow gives {given.dtype}. Export the model with an example from the loader."
        )
    shape = tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in kind.shape.dim)
    pairs = zip(shape, given.shape, strict=False)
    fits = len(shape) == given.ndim and all(theirs in (None, ours) for theirs, ours in pairs)
    if kind.HasField("shape") and not fits:
        raise ValueError(
            f"The model takes {name!r} in the shape {shape}, but the workflow gives {given.shape}, "
            "where None varies. Export it so, as with torch.onnx.export(dynamic_shapes=)."
        )
