"""Whether the footer of an Arrow file accounts for all of it. pyarrow does not show its offsets."""

import struct

import numpy as np

from merlin.loader.io.files.file import File

_TRAILER_BYTES = 10  # The footer's length, and "ARROW1".
_GAP_BYTES = 72  # Padding, and the mark that ends a stream.
_BLOCK = np.dtype([("offset", "<i8"), ("header", "<i4"), ("padding", "<i4"), ("body", "<i8")])
_BLOCK_FIELDS = (2, 3)  # The dictionaries and the record batches.


def check_accounted_for(file: File) -> None:
    """pyarrow reads what the footer lists, and ignores the rest in silence.

    It must have opened the file already, which verifies the footer's structure.
    """
    stop = file.size - _TRAILER_BYTES
    start = stop - int.from_bytes(file.read(stop, stop + 4), "little")
    footer = file.read(start, stop)
    # Without blocks there is only the schema, which is about as long as its copy in the footer.
    end = max(_blocks_end(footer, field) for field in _BLOCK_FIELDS) or 2 * len(footer)
    if start - end > _GAP_BYTES:
        raise OSError(
            "its footer leaves out part of it, as when files are joined end to end; "
            "pass them separately"
        )


def _blocks_end(footer: bytes, field: int) -> int:
    """Where the blocks that one field of the footer, a FlatBuffers table, lists come to an end."""

    def number(code: str, position: int) -> int:
        return int(struct.unpack_from(code, footer, position)[0])

    table = number("<I", 0)
    index = table - number("<i", table)
    entry = 4 + 2 * field
    if entry >= number("<H", index) or not (within := number("<H", index + entry)):
        return 0
    vector = table + within + number("<I", table + within)
    blocks = np.frombuffer(footer, _BLOCK, number("<I", vector), vector + 4)
    return int((blocks["offset"] + blocks["header"] + blocks["body"]).max(initial=0))
