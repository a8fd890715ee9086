"""Which files hold data, and in what format."""

import posixpath
import re
from collections.abc import Container, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from merlin.loader.storage.file import File
from merlin.loader.storage.remote import without_query


class Format(NamedTuple):
    """How files of one kind are known: by `engine=`, by their names or by their first bytes."""

    name: str
    engines: tuple[str, ...]
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...] = ()
    is_text: bool = False

    def begins(self, start: bytes) -> bool:
        """A header such as PARENT or ORCID is told from the format by its control characters."""
        return start.startswith(self.magic) and bool(re.search(rb"[\0\2-\10\16-\31]", start[:64]))

    def has_suffix(self, path: str) -> bool:
        """Text may have the suffix of a compression after its own."""
        return (suffix_of(path) if self.is_text else _last_suffix(path)) in self.suffixes


PARQUET = Format(
    "parquet", ("parquet", "cudf"), (".parquet", ".parq", ".pq", ".pqt"), (b"PAR1", b"PARE")
)
ARROW = Format(
    "arrow",
    ("arrow", "ipc", "feather"),
    (".arrow", ".arrows", ".feather", ".ipc"),
    (b"ARRO", b"\xff\xff\xff\xff"),
)
CSV = Format(
    "csv", ("csv", "tsv"), (".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", ".data"), is_text=True
)
JSONL = Format(
    "jsonl", ("jsonl", "json", "ndjson"), (".jsonl", ".ndjson", ".jsonlines", ".json"), is_text=True
)
ORC = Format("orc", ("orc",), (".orc",), (b"ORC",))
NPY = Format("npy", (), (".npy",), (b"\x93NUMPY",))

_COMPRESSED = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip"}
_SIDE_NAMES = {
    "schema.json",
    "schema.pbtxt",
    "dataset_info.json",
    "dataset_dict.json",
    "dataset_infos.json",
    "manifest",
}
_SIDE_ENDINGS = (".crc", "_$folder$", ".md", ".tmp", "._copying_", ".inprogress", ".metadata.json")
# Hugging Face keeps the results of `map` and `shuffle` beside the data that they came from.
_CACHED_STEP = re.compile(r"cache-[0-9a-f]{16}(_[0-9]+_of_[0-9]+)?\.arrow")
_NOTES = ("readme", "license", "licence")
_NOT_TEXT = {
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    rb"(?s).{257}ustar[\0 ]": "a tar archive. Unpack it",
}
# Formats that are only recognised: how their names end, how they begin, and a way to convert them.
_UNREAD = {
    "TFRecord": (
        r"\.tfrec(ords?)?(-[0-9]+-of-[0-9]+)?(\.gz)?$",
        rb".{4}\0{4}.{4}\n",
        "ray.data.read_tfrecords(path).write_parquet(folder)",
    ),
    "Avro": (r"\.avro$", rb"Obj\x01", "polars.read_avro(path).write_parquet(file)"),
    "LibSVM": (
        r"\.(lib)?svm(\.\w+)?$",
        rb"[-+.0-9]+( qid:[0-9]+)?( [0-9]+:[-+.0-9eE]+){2,} ?(#|\r?\n|[0-9:]*$)",
        "read it with sklearn.datasets.load_svmlight_file, and pass its arrays to "
        "Dataset({...}).to_parquet(folder)",
    ),
}


def suffix_of(path: str) -> str:
    """In lower case, and apart from that of a compression: ".txt" for `a.TXT.gz`."""
    suffix = _last_suffix(path := without_query(path))
    return _last_suffix(path[: -len(suffix)]) if suffix in _COMPRESSED else suffix


def format_by_start(file: File, formats: Sequence[Format]) -> Format | None:
    start = file.read(0, 64)
    return next((format for format in formats if format.begins(start)), None)


def other_than_text(start: bytes) -> str | None:
    """What a file that begins so is, and what to do with it, if it is known not to be text."""
    for format in PARQUET, ARROW, ORC:
        if format.begins(start):
            return f'{format.name}. Pass engine="{format.name}", and unpack it if it is compressed'
    return next((what for magic, what in _NOT_TEXT.items() if re.match(magic, start)), None)


def is_side_file(relative: str, pattern: str = "", others: Container[str] = ()) -> bool:
    """Whether a path below the data's folder is a writer's bookkeeping.

    As in a shell, a part of a glob `pattern` that starts like a hidden name asks for such names.
    `others` are the paths that were found with it.
    """
    *folders, name = relative.strip("/").split("/")
    asked = [part for part in pattern.split("/") if part.startswith(("_", "."))]
    for part in [*(folder for folder in folders if folder[:1] == "." or "=" not in folder), name]:
        if part.startswith(("_", ".")) and not any(fnmatchcase(part, one) for one in asked):
            return True
    if _CACHED_STEP.fullmatch(name):
        return "cache-" not in pattern
    if name == "state.json":  # Hugging Face's, or a table of states.
        return relative.removesuffix(name) + "dataset_info.json" in others
    name = name.lower()
    return (
        name.removesuffix(".txt") in _NOTES or name in _SIDE_NAMES or name.endswith(_SIDE_ENDINGS)
    )


def choose_format(
    files: Sequence[File],
    formats: Sequence[Format],
    engine: str | None,
    location: str,
    named: bool,
    default: Format | None = None,
) -> tuple[str, list[File]]:
    """The name of the format, and the files that have it. Only `engine` leaves others out."""
    if not files:
        raise FileNotFoundError(f"There are no data files in {location}.")
    asked = next((format for format in formats if engine in format.engines), None)
    if asked and named:
        return asked.name, list(files)
    found = [_format_of(file, formats, named) for file in files]
    chosen = asked or next((format for format in formats if format in found), None)
    if chosen is None and default:
        return default.name, list(files)
    if not (asked or default) and chosen in (None, CSV):
        _refuse_unread(files[found.index(chosen)])
    if chosen is None:
        raise ValueError(
            f"Cannot tell the format of {files[0].name}. Say which it is with engine=, one of "
            f"{[format.name for format in formats]}."
        )
    pairs = list(zip(files, found, strict=True))
    if not asked:
        _refuse_mixed([pair for pair in pairs if pair[0].size], chosen, location)
    # Text is often saved under any name, or none.
    accepted = (chosen, None) if asked and asked.is_text else (chosen,)
    return chosen.name, [file for file, format in pairs if format in accepted] or list(files)


def _format_of(file: File, formats: Sequence[Format], named: bool) -> Format | None:
    by_name = next((format for format in formats if format.has_suffix(file.path)), None)
    if by_name and not (by_name.is_text and named):
        return by_name
    return format_by_start(file, formats) or by_name  # Hive's files have no suffix.


def _refuse_mixed(
    pairs: Sequence[tuple[File, Format | None]], chosen: Format, location: str
) -> None:
    """A .txt file beside other text may be more rows, or somebody's notes."""
    firsts: dict[tuple[Format | None, bool], File] = {}
    for file, format in pairs:
        firsts.setdefault((format, suffix_of(file.path) == ".txt"), file)
    if len(firsts) < 2:
        return
    kinds = sorted(firsts, key=lambda kind: (kind[0] is None, kind[1], kind[0] != chosen))
    (format, _), first, other = kinds[0], firsts[kinds[0]], firsts[kinds[1]]
    engine, name = (format or chosen).name, posixpath.basename(first.name)
    is_taken = (format or chosen).is_text and kinds[1][0] in (format, None)
    pattern = f"*{suffix_of(name)}*" if suffix_of(name) else f"{name[:1]}*"
    raise ValueError(
        f"{location} has files of several kinds, such as {first.name} and {other.name}. Choose "
        f'with a glob such as "{posixpath.dirname(first.name)}/{pattern}", or pass '
        f'engine="{engine}" to {"read both" if is_taken else "leave the other kinds out"}.'
    )


def _refuse_unread(file: File) -> None:
    start, name = file.read(0, 4096), posixpath.basename(file.name).lower()
    for format, (suffix, content, remedy) in _UNREAD.items():
        if re.search(suffix, name) or re.match(content, start, re.DOTALL):
            raise ValueError(
                f"{file.name} looks like {format}, which is not read. Convert it to Parquet: "
                f"{remedy}. If it is text after all, say so with engine=."
            )


def _last_suffix(path: str) -> str:
    return posixpath.splitext(without_query(path))[1].lower()
