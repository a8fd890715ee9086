"""Tensors as the nodes of an ONNX model, and that model as a file."""

import itertools
import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import onnx
import pyarrow as pa
from onnx import helper, numpy_helper

from merlin.loader.export.tensor import TEXT, Tensor, onnx_type
from merlin.loader.kernels.memory import HostArray
from merlin.loader.storage.atomic import atomic_path, naming

OPSET, IR_VERSION = 19, 9
ML, ML_OPSET = "ai.onnx.ml", 4
MOST_BYTES = 2**31 - 2**20
"""What one ONNX file can hold, less some room for names."""
_SMALL = 2**12
_PAGE = 2**16  # A runtime maps an array that begins at a multiple of this.


class Draft:
    """A model that is being put together. Its large arrays are not copied until it is saved."""

    def __init__(self, inputs: Sequence[Tensor], *, has_defaults: bool) -> None:
        self.model = onnx.ModelProto(ir_version=IR_VERSION, producer_name="merlin-loader")
        self.model.opset_import.append(helper.make_opsetid("", OPSET))
        self.graph = self.model.graph
        self.graph.name = "workflow"
        self._names = {each.key: each.attributes["name"] for each in inputs}
        self._arrays: list[tuple[onnx.TensorProto, HostArray]] = []
        self._taken, self._node_names = set[str](), Counter[str]()
        self._new_names = (f"workflow/{number}" for number in itertools.count())
        for each in inputs:
            name = self._claim(each.attributes["name"])
            self.graph.input.append(_described(name, each))
            if has_defaults and "default" in each.attributes:  # It may then be left out.
                self.add_array(name, each.attributes["default"])

    def give(self, outputs: Mapping[str, Tensor]) -> None:
        for name, tensor in outputs.items():
            name = self.output_name(name)
            self.assign(name, tensor)
            self.graph.output.append(_described(name, tensor))

    def output_name(self, name: str) -> str:
        """In ONNX a name has one value, so an output cannot have that of an input."""
        return self._claim(f"{name}__out" if name in self._taken else name)

    def assign(self, name: str, tensor: Tensor) -> None:
        self._assign(name, tensor, self.graph, self._names)

    def add_choices(self, outputs: Iterable[Tensor]) -> None:
        """The `If` that some of them depend on. It must come before any of them is assigned."""
        self._choose(outputs, self.graph, self._names)

    def add_array(self, name: str, array: HostArray) -> None:
        if array.dtype == TEXT or array.nbytes < _SMALL:
            self.graph.initializer.append(_tensor_proto(array, name))
        else:
            described = {"dims": array.shape, "data_type": onnx_type(array.dtype)}
            self._arrays.append((self.graph.initializer.add(name=name, **described), array))

    def use_opset(self, domain: str, version: int) -> None:
        """At least that `version`."""
        for opset in self.model.opset_import:
            if opset.domain == domain:
                opset.version = max(opset.version, version)
                return
        self.model.opset_import.append(helper.make_opsetid(domain, version))

    def save(self, path: Path) -> None:
        """A reader finds the old model with the old data, or the new with the new."""
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder. Give a file's name, such as model.onnx.")
        size = sum(each.ByteSize() for each in (*self.graph.node, *self.graph.initializer))
        if size > MOST_BYTES:
            raise ValueError(
                f"The workflow's strings take {size / 1e9:.1f} GB, and ONNX holds at most 2 GB of "
                "them. Keep fewer with max_size= or min_count=, or use integer ids."
            )
        data = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.data")
        earlier = re.compile(re.escape(path.name) + r"\.[0-9a-f]{8}\.data")
        stale = [each for each in path.parent.glob("*.data") if earlier.fullmatch(each.name)]
        with atomic_path(path) as draft, naming(path):
            if size + sum(array.nbytes for _, array in self._arrays) <= MOST_BYTES:
                for proto, array in self._arrays:
                    proto.raw_data = array.tobytes()
            else:
                with atomic_path(data) as beside, open(beside, "wb") as file:
                    for proto, array in self._arrays:
                        _store_beside(proto, array, file, data.name)
            draft.write_bytes(self.model.SerializeToString())
        for each in stale:
            each.unlink(missing_ok=True)

    def _claim(self, name: str) -> str:
        if name in self._taken:
            raise ValueError(f"The graph would have two tensors {name!r}. Rename a column.")
        self._taken.add(name)
        return name

    def _choose(
        self, outputs: Iterable[Tensor], graph: onnx.GraphProto, names: dict[bytes, str]
    ) -> None:
        """The outermost `If`s before `outputs` have one condition, and become one node."""
        needed = in_order(outputs, names, lambda each: () if each.op == "If" else each.inputs)
        if not (choices := [each for each in needed if each.op == "If"]):
            return
        conditions, *sides = zip(*(each.inputs for each in choices), strict=True)
        self._assign(condition := next(self._new_names), conditions[0], graph, names)
        yes, no = (self._branch(side, dict(names)) for side in sides)
        made = {each.key: next(self._new_names) for each in choices}
        graph.node.append(
            helper.make_node("If", [condition], [*made.values()], then_branch=yes, else_branch=no)
        )
        names |= made

    def _branch(self, outputs: Sequence[Tensor], names: dict[bytes, str]) -> onnx.GraphProto:
        self._choose(outputs, branch := onnx.GraphProto(name=next(self._new_names)), names)
        for tensor in outputs:
            self._assign(name := next(self._new_names), tensor, branch, names)
            branch.output.append(
                helper.make_tensor_value_info(name, onnx_type(tensor.stored), None)
            )
        return branch

    def _assign(
        self, name: str, tensor: Tensor, graph: onnx.GraphProto, names: dict[bytes, str]
    ) -> None:
        is_new = tensor.key not in names and tensor.value is None
        for each in in_order([tensor], names):
            names[each.key] = name if each is tensor and is_new else next(self._new_names)
            self._add(each, graph, names)
        if not is_new:
            graph.node.append(helper.make_node("Identity", [names[tensor.key]], [name]))

    def _add(self, tensor: Tensor, graph: onnx.GraphProto, names: dict[bytes, str]) -> None:
        name, inputs = names[tensor.key], [names[each.key] for each in tensor.inputs]
        if tensor.value is not None:
            self.add_array(name, tensor.value)
            return
        attributes = dict(tensor.attributes)
        if tensor.op == "Output":  # One of a node's several. A runtime drops the copy.
            part = f"{inputs[0]}/{attributes['at']}"
            graph.node.append(helper.make_node("Identity", [part], [name]))
            return
        outputs = [f"{name}/{at}" for at in range(attributes.pop("outputs", 0))] or [name]
        node = graph.node.add(op_type=tensor.op, input=inputs, output=outputs)
        node.name = attributes.pop("name", name)
        node.name += " " * self._node_names[node.name]  # A message may repeat, and a name may not.
        self._node_names[node.name.rstrip()] += 1
        for key, value in attributes.items():
            is_array = isinstance(value, np.ndarray | pa.Array)
            node.attribute.append(
                helper.make_attribute(key, _tensor_proto(value) if is_array else value)
            )
        if tensor.op == "LabelEncoder":
            node.domain = ML
            self.use_opset(ML, ML_OPSET)


def hashed_sizes(outputs: Iterable[Tensor]) -> dict[bytes, int]:
    """The size of each of the runtime's hash tables of integers that they need, by its key."""
    tables = {each.key: each.attributes.get("keys_tensor") for each in in_order(outputs, {})}
    return {key: len(ids) for key, ids in tables.items() if isinstance(ids, np.ndarray)}


def in_order(
    tensors: Iterable[Tensor],
    done: Iterable[bytes],
    inputs: Callable[[Tensor], Sequence[Tensor]] = lambda each: each.inputs,
) -> Iterator[Tensor]:
    """Each once, after its inputs. A graph may be deeper than Python's stack."""
    seen, waiting = set(done), list(tensors)
    while waiting:
        if (last := waiting[-1]).key in seen:
            waiting.pop()
        elif new := [each for each in inputs(last) if each.key not in seen]:
            waiting += reversed(new)
        else:
            seen.add(last.key)
            yield last


def _described(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx_type(tensor.dtype), tensor.shape)


def _tensor_proto(array: HostArray | pa.Array, name: str = "") -> onnx.TensorProto:
    if isinstance(array, np.ndarray) and array.dtype != TEXT:
        return numpy_helper.from_array(array, name)
    shape = array.shape if isinstance(array, np.ndarray) else (len(array),)
    text = pa.array(array.ravel()) if isinstance(array, np.ndarray) else array
    items = text.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
    return onnx.TensorProto(name=name, dims=shape, data_type=onnx_type(TEXT), string_data=items)


def _store_beside(proto: onnx.TensorProto, array: HostArray, file: IO[bytes], name: str) -> None:
    offset = file.seek(-(-file.tell() // _PAGE) * _PAGE)
    file.write(np.ascontiguousarray(array).data)
    proto.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": name, "offset": offset, "length": array.nbytes}.items():
        proto.external_data.add(key=key, value=str(value))
