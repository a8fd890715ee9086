"""Operators' arguments and what they have learned, as JSON that refers to files of arrays.

None, booleans, integers, finite floats, strings and lists are themselves. Any other value is an
object with one key, which names its kind.
"""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader import arrays
from merlin.loader.arrays.libraries import is_instance
from merlin.loader.arrow.nested import whole_array
from merlin.loader.expressions import Expr, terms
from merlin.loader.expressions.expr import restored
from merlin.loader.graph.node import ColumnSelector, Node, as_selector
from merlin.loader.kernels.memory import HostArray
from merlin.loader.request.inputs import named_type
from merlin.loader.schema import Tags
from merlin.loader.sources.frames import to_arrow
from merlin.loader.sources.parquet.writer import by_decoded_size, write_file
from merlin.loader.storage.manifest import Record, open_checked
from merlin.loader.tables.adapters.numpy import NpyFileTable
from merlin.loader.tables.vocabulary import Vocabulary

_TYPES = {"bool": bool, "int": int, "float": float, "str": str, "bytes": bytes, "object": object}


class UnsavableError(TypeError):
    """Its text names the value, and the caller adds the operator."""


class ValueEncoder:
    """Collects the arrays, so that nothing is written until every value has been accepted."""

    def __init__(self) -> None:
        self.files: dict[str, HostArray | pa.Table | NpyFileTable] = {}
        self._seen: dict[int, tuple[object, Any]] = {}  # A table that is used twice is saved once.

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return self._scalar(value)
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": repr(value)}
        if isinstance(value, list):
            return [self.encode(each) for each in value]
        if isinstance(value, tuple):
            return {"tuple": self.encode(list(value))}
        if isinstance(value, Mapping):
            return {"dict": [[self.encode(k), self.encode(v)] for k, v in value.items()]}
        if isinstance(value, range):
            return {"range": [value.start, value.stop, value.step]}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, os.PathLike) and not isinstance(value, NpyFileTable):
            return os.fsdecode(value)
        if isinstance(value, Tags):
            return {"tag": value.value}
        if isinstance(value, Node):
            selector = as_selector(value)
            return {
                "selector": [selector.names, self.encode(list(selector.tags)), selector.literal]
            }
        if isinstance(value, Expr):
            return {"expression": terms.to_json(value.term)}
        if isinstance(value, pa.DataType):
            return {"arrow_type": str(value)}
        if isinstance(value, type) and value in _TYPES.values():
            return {"type": value.__name__}
        if isinstance(value, np.dtype) or (
            isinstance(value, type) and issubclass(value, np.generic)
        ):
            return {"dtype": np.dtype(value).name}
        if id(value) not in self._seen:
            self._seen[id(value)] = value, self._array(value)
        return self._seen[id(value)][1]

    def write(self, folder: Path) -> None:
        for name, content in self.files.items():
            if isinstance(content, pa.Table):
                write_file(folder / name, content.schema, by_decoded_size([content]))
            elif isinstance(content, NpyFileTable):
                content.save(folder / name)
            else:
                np.save(folder / name, content, allow_pickle=False)

    def _scalar(self, value: np.generic) -> Any:
        if value.dtype.kind in "biuf":
            return {"number": [value.dtype.name, self.encode(value.item())]}
        return self.encode(value.item()) if value.dtype.kind in "SU" else self._array(value)

    def _array(self, value: Any) -> Any:
        if isinstance(value, Vocabulary):
            table = pa.table({"id": value.seen, "count": value.seen_counts})
            return {"vocabulary": [self._file(table), len(value)]}
        if isinstance(value, NpyFileTable):
            return {"mapped": self._file(value)}
        if isinstance(value, pa.Table):
            return {"table": self._file(value)}
        is_series = any(is_instance(value, name, "Series") for name in ("pandas", "polars"))
        if is_series or isinstance(value, pa.Array | pa.ChunkedArray):
            return {"arrow": self._file(pa.table({"values": to_arrow(value)}))}
        if not callable(value) and (arrays.library_of(value) or hasattr(value, "__array__")):
            array = np.asarray(value if isinstance(value, np.generic) else arrays.to_numpy(value))
            if array.dtype.kind in "OT":
                table = pa.table({"values": to_arrow(array.ravel())})
                return {"objects": [self._file(table), list(array.shape)]}
            if array.dtype.name == "bfloat16":  # A .npy file has no such type.
                array = array.astype(np.float32)
            return {"array": self._file(array)}
        if callable(value):
            raise UnsavableError(f"the function {getattr(value, '__name__', value)!r}")
        raise UnsavableError(f"a {type(value).__name__}")

    def _file(self, content: HostArray | pa.Table | NpyFileTable) -> str:
        name = f"{len(self.files):04}.{'parquet' if isinstance(content, pa.Table) else 'npy'}"
        self.files[name] = content
        return name


class ValueDecoder:
    """Reads a file of `folder` only if it matches its record in `files`."""

    def __init__(self, folder: Path, files: Mapping[str, Record]) -> None:
        self._folder, self._files = folder, files
        self._read: dict[str, Any] = {}
        self._kinds: dict[str, Callable[[Any], Any]] = {
            "float": float,
            "number": lambda held: np.dtype(held[0]).type(self.decode(held[1])),
            "tuple": lambda held: tuple(self.decode(held)),
            "dict": lambda held: dict(self.decode(held)),
            "range": lambda held: range(*held),
            "bytes": bytes.fromhex,
            "tag": Tags,
            "selector": lambda held: _selector(*self.decode(held)),
            "expression": restored,
            "arrow_type": named_type,
            "type": _TYPES.__getitem__,
            "dtype": np.dtype,
            "array": self._file,
            "mapped": lambda name: NpyFileTable(folder / name, True, self._record(name)),
            "table": self._file,
            "arrow": self._column,
            "objects": lambda held: self._column(held[0]).to_numpy(False).reshape(held[1]),
            "vocabulary": lambda held: Vocabulary(
                self._column(held[0]), self._column(held[0], 1).to_numpy(), held[1]
            ),
        }

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.decode(each) for each in value]
        if not isinstance(value, dict):
            return value
        ((kind, held),) = value.items()
        return self._kinds[kind](held)

    def open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        return open_checked(self._folder / name, self._record(name))

    def _record(self, name: str) -> Record:
        if name not in self._files:
            raise ValueError(f"The workflow's manifest.json is damaged: it does not list {name}.")
        return self._files[name]

    def _file(self, name: str) -> Any:
        if name not in self._read:
            with self.open(name) as file:
                if name.endswith(".npy"):
                    self._read[name] = np.load(file, allow_pickle=False)
                else:  # Arrow's own threads must not touch a Python file: they can hang at exit.
                    stored = pq.ParquetFile(file, pre_buffer=False)
                    self._read[name] = stored.read(use_threads=False).combine_chunks()
        return self._read[name]

    def _column(self, name: str, number: int = 0) -> pa.Array:
        return whole_array(self._file(name).column(number))


def _selector(names: list[str], tags: list[Any], literal: bool = True) -> ColumnSelector:
    """Version 1 has no `literal`, and all its selectors were."""
    return ColumnSelector(names, tags, literal=literal)
