"""Tensors as the nodes of an ONNX model, and that model as a file."""

import re
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
        is_new = tensor.key not in self._names and tensor.value is None
        for each in _in_order([tensor], self._names):
            self._add(each, name if each is tensor and is_new else f"workflow/{len(self._names)}")
        if not is_new:
            self.graph.node.append(helper.make_node("Identity", [self._names[tensor.key]], [name]))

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

    def _add(self, tensor: Tensor, name: str) -> None:
        self._names[tensor.key] = name
        if tensor.value is not None:
            self.add_array(name, tensor.value)
            return
        attributes = dict(tensor.attributes)
        node = self.graph.node.add(op_type=tensor.op, name=attributes.pop("name", name))
        node.name += " " * self._node_names[node.name]  # A message may repeat, and a name may not.
        self._node_names[node.name.rstrip()] += 1
        node.input.extend(self._names[each.key] for each in tensor.inputs)
        node.output.append(name)
        for key, value in attributes.items():
            is_array = isinstance(value, np.ndarray | pa.Array)
            node.attribute.append(
                helper.make_attribute(key, _tensor_proto(value) if is_array else value)
            )
        if tensor.op == "LabelEncoder":
            node.domain = ML
            self.use_opset(ML, ML_OPSET)


def hashed_sizes(outputs: Iterable[Tensor]) -> list[int]:
    """The size of each hash table of integers that they need."""
    tables = (each.attributes.get("keys_tensor") for each in _in_order(outputs, {}))
    return [len(keys) for keys in tables if isinstance(keys, np.ndarray)]


def _in_order(tensors: Iterable[Tensor], done: Iterable[bytes]) -> Iterator[Tensor]:
    """Each once, after its inputs. A graph may be deeper than Python's stack."""
    seen, waiting = set(done), list(tensors)
    while waiting:
        if (last := waiting[-1]).key in seen:
            waiting.pop()
        elif new := [each for each in last.inputs if each.key not in seen]:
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
