"""What a file's name says about its contents."""

from pathlib import PurePosixPath

_COMPRESSED = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip"}
_FORMATS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", ".data"], "csv"),
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines", ".json"], "jsonl"),
}


def text_format(path: str) -> str | None:
    """Return "csv" or "jsonl" as the file's name suggests, or None when it is not text."""
    name = PurePosixPath(path.lower())
    if name.suffix in _COMPRESSED:
        name = name.with_suffix("")
    return _FORMATS.get(name.suffix)
