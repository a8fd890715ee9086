"""Vectors, and perhaps their ids, among the tensors of a `.safetensors` or `.pt` file."""

import contextlib
import json
import math
import mmap
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader import arrays
from merlin.loader.extras import install_command
from merlin.loader.kernels.memory import HostArray
from merlin.loader.storage.file import File
from merlin.loader.tables.files.request import PART_BYTES, Advance, TableRequest, VectorBlock
from merlin.loader.tables.table import describe

_TYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind}{bits}": f"<{kind.lower()}{bits // 8}"
    for kind in "IUF"
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("F", 8)
}


def read_safetensors(
    request: TableRequest, files: list[File], advance: Advance
) -> Iterator[VectorBlock]:
    vectors, ids, is_bfloat16 = map_safetensors(request, files[0])
    for block, some in _blocks(vectors, ids, advance):
        # A bfloat16 is the upper half of a float32.
        yield VectorBlock((block.astype("u4") << 16).view("f4") if is_bfloat16 else block, some)


def map_safetensors(request: TableRequest, file: File) -> tuple[HostArray, pa.Array | None, bool]:
    """The vectors where they lie in the file, their ids, and whether they are bfloat16's bits."""
    try:
        import safetensors
    except ModuleNotFoundError as error:
        error.add_note(f"To read it, run: {install_command('safetensors')}")
        raise
    if not file.is_local:
        raise ValueError("A .safetensors table is mapped, so it must be local. Download it first.")
    try:
        with safetensors.safe_open(file.path, "numpy") as opened:
            shapes = {name: opened.get_slice(name).get_shape() for name in opened.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"It is not a whole .safetensors file ({error}). Fetch it again."
        ) from None
    # The library has checked the header, but gives only copies of the tensors.
    with open(file.path, "rb") as stream:
        start = 8 + int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(start - 8))
        memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)

    def mapped(name: str) -> HostArray:
        kind, offset = header[name]["dtype"], start + header[name]["data_offsets"][0]
        if kind not in _TYPES:
            raise ValueError(f"The tensor {name!r} is {kind}. Save it as float32 or float16.")
        flat = np.frombuffer(memory, _TYPES[kind], math.prod(shapes[name]), offset)
        return flat.reshape(shapes[name])

    name, id_name = _choose(request, shapes)
    if hasattr(mmap, "MADV_RANDOM") and request.mapped:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_RANDOM)  # Read-ahead would pull in the whole file.
    ids = None if id_name is None else pa.array(mapped(id_name).copy())
    return mapped(name), ids, header[name]["dtype"] == "BF16"


def read_torch(request: TableRequest, files: list[File], advance: Advance) -> Iterator[VectorBlock]:
    try:
        import torch
    except ModuleNotFoundError as error:
        error.add_note(f"To read it, run: {install_command('torch')}")
        raise
    (file,) = files
    can_map = file.is_local and file.read(0, 2) == b"PK"
    try:
        with file.stream() as stream:
            source = file.path if can_map else stream
            saved = torch.load(source, "cpu", weights_only=True, mmap=can_map)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(
            "It is damaged, has the format from before PyTorch 1.6, or holds more than tensors, "
            "whose code is never run. Save the tensor or the model's state_dict() with torch.save."
        ) from error
    found = dict(_entries(saved, "", torch.Tensor))
    shapes = {name: getattr(one, "shape", None) or [len(one)] for name, one in found.items()}
    name, id_name = _choose(request, shapes)
    describe(shapes[name], str(found[name].dtype).removeprefix("torch."))
    ids = None if id_name is None else found[id_name]
    ids = ids if ids is None else pa.array(ids if isinstance(ids, list) else ids.numpy())
    for block, some in _blocks(found[name], ids, advance):
        yield VectorBlock(arrays.to_numpy(block), some)


def _entries(saved: Any, name: str, tensor: Any) -> Iterator[tuple[str, Any]]:
    """Tensors and lists, named as in a `state_dict` however deeply they lie in dicts."""
    if isinstance(saved, Mapping):
        for key, value in saved.items():
            yield from _entries(value, f"{name}.{key}" if name else str(key), tensor)
    elif isinstance(saved, list) or (isinstance(saved, tensor) and saved.ndim):
        yield name, saved


def _choose(request: TableRequest, sizes: Mapping[str, Any]) -> tuple[str, str | None]:
    """A model has many 1-D tensors, such as biases, so ids are only ever found by their name."""
    shapes = {name: tuple(shape) for name, shape in sizes.items()}
    return request.choose_arrays(shapes, [name for name in ("id", "ids") if name in shapes])


def _blocks(vectors: Any, ids: pa.Array | None, advance: Advance) -> Iterator[tuple[Any, Any]]:
    step = max(1, PART_BYTES // max(1, 4 * vectors.shape[1]))
    for start in range(0, len(vectors), step):
        block = vectors[start : start + step]
        yield block, None if ids is None else ids.slice(start, step)
        advance(len(block) / len(vectors))
