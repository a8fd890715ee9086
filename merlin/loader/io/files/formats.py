"""Which files hold data, and in what format."""

import posixpath
import re
import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase

from merlin.loader.io.files.file import File
from merlin.loader.io.text import text_format

ENGINES = {
    **dict.fromkeys(["parquet", "cudf"], "parquet"),
    **dict.fromkeys(["arrow", "ipc", "feather"], "arrow"),
    **dict.fromkeys(["csv", "tsv"], "csv"),
    **dict.fromkeys(["jsonl", "json", "ndjson"], "jsonl"),
}
_SUFFIXES = {
    **dict.fromkeys([".parquet", ".parq", ".pq", ".pqt"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], "arrow"),
}
_MAGIC = {b"PAR1": "parquet", b"PARE": "parquet", b"ARRO": "arrow", b"\xff\xff\xff\xff": "arrow"}
_SIDE_NAMES = {
    "schema.json",
    "schema.pbtxt",
    "dataset_info.json",
    "dataset_dict.json",
    "state.json",
}
_SIDE_ENDINGS = (".crc", "_$folder$", ".md", ".tmp", "._copying_", ".inprogress", ".metadata.json")
# Hugging Face keeps the results of `map` and `shuffle` beside the data that they came from.
_CACHED_STEP = re.compile(r"cache-[0-9a-f]{16}(_[0-9]+_of_[0-9]+)?\.arrow")
_NOTES = ("readme", "license", "licence")


def is_side_file(relative: str, pattern: str = "") -> bool:
    """Whether a path below the data's folder is a writer's bookkeeping.

    As in a shell, a part of a glob `pattern` that starts like a hidden name asks for such names.
    """
    *folders, name = relative.strip("/").split("/")
    asked = [part for part in pattern.split("/") if part.startswith(("_", "."))]
    for part in [*(folder for folder in folders if folder[:1] == "." or "=" not in folder), name]:
        if part.startswith(("_", ".")) and not any(fnmatchcase(part, one) for one in asked):
            return True
    if _CACHED_STEP.fullmatch(name):
        return "cache-" not in pattern
    name = name.lower()
    return (
        name.removesuffix(".txt") in _NOTES or name in _SIDE_NAMES or name.endswith(_SIDE_ENDINGS)
    )


def choose_format(
    files: Sequence[File], engine: str | None, location: str, named: bool
) -> tuple[str, list[File]]:
    """The format, and the files that have it. Beside Parquet, other files are passed over."""
    if named and engine:
        return engine, list(files)
    formats = [_format_of(file, named) for file in files]
    chosen = engine or next((one for one in ENGINES.values() if one in formats), None)
    # Text is often saved under any name, or none.
    accepted = (engine, None) if engine in ("csv", "jsonl") else (chosen,)
    pairs = list(zip(files, formats, strict=True))
    if chosen and (matching := [file for file, format in pairs if format in accepted]):
        if not engine:
            others = [
                file for file, format in pairs if format != chosen and _may_be_data(file, format)
            ]
            _warn_of_others(others, chosen, location)
        return chosen, matching
    if engine and files:
        return engine, list(files)
    if not files:
        raise FileNotFoundError(f"There are no data files in {location}.")
    raise ValueError(
        f"Cannot tell the format of {files[0].name}. If it is Parquet, Arrow, CSV or JSON Lines, "
        "say which with engine='parquet', 'arrow', 'csv' or 'jsonl'."
    )


def _format_of(file: File, named: bool) -> str | None:
    if binary := _SUFFIXES.get(posixpath.splitext(file.path)[1].lower()):
        return binary
    text = text_format(file.path)
    if text and not named:
        return text
    return _MAGIC.get(file.read(0, 4), text)  # Hive's files have no suffix.


def _may_be_data(file: File, format: str | None) -> bool:
    suffix = posixpath.splitext(file.path)[1]
    return file.size > 0 and (suffix not in (".txt", ".json") if format else not suffix)


def _warn_of_others(others: Sequence[File], chosen: str, location: str) -> None:
    if others:
        warnings.warn(
            f"Reading only the {chosen} files of {location}, and not {len(others)} more such as "
            f"{others[0].name}. Choose with engine= or a glob.",
            stacklevel=2,
        )
