"""Puts a user's ONNX model behind a workflow, so that one graph goes from a request to a score."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper, version_converter

from merlin.loader.columns.flat import flat_names
from merlin.loader.export.tensor import Tensor, onnx_type
from merlin.loader.export.writing import OPSET, Draft
from merlin.loader.kernels.memory import HostArray
from merlin.loader.program import Program
from merlin.loader.schema.shapes import held_shape

_PREFIX = "model/"
_WEIGHTS = {onnx_type(np.dtype(code)) for code in "efdbBhHiIqQ"}


class Model:
    """Weights in files of their own stay there until they are copied to the new one."""

    def __init__(self, given: Any) -> None:
        self._folder = Path()
        if isinstance(given, str | os.PathLike):
            self._folder = (path := Path(given).expanduser()).parent
            try:
                given = onnx.load(path, load_external_data=False)
            except DecodeError:
                raise ValueError(f"{path} is not an ONNX model.") from None
        proto = getattr(given, "model_proto", given)  # What `torch.onnx.export` returns.
        if not isinstance(proto, onnx.ModelProto):
            raise TypeError(
                f"model is an ONNX model or its path, got a {type(given).__name__}. Export it "
                "first, as with torch.onnx.export."
            )
        weights = {each.name for each in proto.graph.initializer}
        self.inputs = [each for each in proto.graph.input if each.name not in weights]
        if not self.inputs:
            raise ValueError("The model has no inputs, so it cannot follow the workflow.")
        self._proto = _with_our_operators(proto)

    def takes(self, program: Program) -> tuple[str, ...]:
        """The outputs of `program` that it reads."""
        columns = {
            flat: column.name
            for column in program.output_schema
            for flat in flat_names(column.name, held_shape(column.shape).count(None) - 1)
        }
        self._check_names(columns)
        return tuple(dict.fromkeys(columns[each.name] for each in self.inputs))

    def follow(self, draft: Draft, outputs: Mapping[str, Tensor]) -> None:
        """Add it to `draft`, with `outputs` as its inputs."""
        self._check_names(outputs)
        for each in self.inputs:
            _check_type(each, outputs[each.name])
            draft.assign(_PREFIX + each.name, outputs[each.name])
        model = copy.deepcopy(self._proto)
        _rename(graph := model.graph)
        for at in reversed(range(len(graph.initializer))):
            if graph.initializer[at].data_type in _WEIGHTS:  # These may go beside the file.
                weights = graph.initializer.pop(at)
                draft.add_array(weights.name, self._array(weights))
        onnx.load_external_data_for_model(model, str(self._folder))
        draft.graph.node.extend(graph.node)
        draft.graph.initializer.extend(graph.initializer)
        draft.graph.sparse_initializer.extend(graph.sparse_initializer)
        for inner in graph.output:
            name = draft.output_name(inner.name.removeprefix(_PREFIX))
            draft.graph.node.append(helper.make_node("Identity", [inner.name], [name]))
            draft.graph.output.add(name=name, type=inner.type)
        draft.model.functions.extend(model.functions)
        draft.model.ir_version = max(draft.model.ir_version, model.ir_version)
        for opset in model.opset_import:
            draft.use_opset("" if opset.domain == "ai.onnx" else opset.domain, opset.version)

    def _array(self, weights: onnx.TensorProto) -> HostArray:
        if external_data_helper.uses_external_data(weights) and weights.dims and all(weights.dims):
            place = external_data_helper.ExternalDataInfo(weights)
            file = (self._folder / place.location).resolve()
            if file.is_relative_to(self._folder.resolve()):  # onnx judges any other.
                dtype = helper.tensor_dtype_to_np_dtype(weights.data_type)
                return np.memmap(file, dtype, "r", place.offset or 0, tuple(weights.dims))
        return np.asarray(numpy_helper.to_array(weights, str(self._folder)))

    def _check_names(self, outputs: Mapping[str, object]) -> None:
        if lacking := [each.name for each in self.inputs if each.name not in outputs]:
            raise ValueError(
                f"The model takes {lacking}, but the workflow gives {list(outputs)}. Name its "
                "inputs after those, as with torch.onnx.export(input_names=)."
            )


def _rename(graph: onnx.GraphProto) -> None:
    """Its names may be those of columns. `onnx.compose` misses the weights that a loop reads."""
    sparse = [each.values for each in graph.sparse_initializer]
    for each in *graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse:
        each.name = _PREFIX + each.name
    for node in graph.node:
        node.name = node.name and _PREFIX + node.name
        for names in node.input, node.output:
            names[:] = [name and _PREFIX + name for name in names]
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                _rename(inner)


def _with_our_operators(model: onnx.ModelProto) -> onnx.ModelProto:
    """In a version of the standard that has them."""
    if all(one.domain not in ("", "ai.onnx") or one.version >= OPSET for one in model.opset_import):
        return model
    try:
        return version_converter.convert_version(model, OPSET)
    except Exception as error:  # Its kinds differ from one release to the next.
        raise ValueError(f"Export the model with an opset of {OPSET} or later.") from error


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
