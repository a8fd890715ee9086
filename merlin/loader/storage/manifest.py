"""The list of a folder's files, with their sizes and checksums, which says that it is whole.

Every cache entry, saved workflow, checkpoint and written data set is published in the same way:

    with atomic_path(target) as draft:
        ...  # Make the folder, and write its files.
        seal(draft, {"format": ..., "version": ...})
"""

import contextlib
import hashlib
import json
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import fsspec

from merlin.loader.storage.atomic import atomic_path, flush, naming
from merlin.loader.storage.remote import retry
from merlin.loader.storage.urls import without_secrets

MANIFEST = "manifest.json"
_BLOCK_BYTES = 2**16
_THREADS = 4

Manifest = dict[str, Any]
"""Its `format`, `version` and `files`, which has a `Record` by name, and what a format adds."""
Record = dict[str, Any]
"""A file's `size` and `crc32`. Earlier formats have only a `crc32`, only a `sha256`, or nothing."""
_DATA_HEADER = {"format": "merlin-loader data set", "version": 1}
_DATA_MANIFEST = f".merlin/{MANIFEST}"  # Hidden, so other readers pass over it.


def seal(folder: Path, header: Mapping[str, Any], name: str = MANIFEST) -> None:
    """Write `header` into `folder`, with the records of the files there that are not hidden."""
    paths = [folder / each for each in visible_files(folder)]
    (folder / name).parent.mkdir(exist_ok=True)
    with naming(folder / name):
        (folder / name).write_text(_text({**header, "files": records_of(paths)}))


def write_manifest(path: Path, manifest: Manifest) -> None:
    """Add or replace a manifest in one step."""
    with naming(path), atomic_path(path) as draft:
        draft.write_text(_text(manifest))


def read_manifest(path: Path, format: str, version: int) -> Manifest:
    """A ValueError if it is damaged, of another `format`, or of a later `version`."""
    try:
        manifest: Manifest = json.loads(path.read_bytes())
        is_ours, is_newer = manifest["format"] == format, manifest["version"] > version
        if is_ours and not is_newer:
            if "files" not in manifest:  # As version 0.1 wrote it.
                manifest["files"] = {k: {"sha256": v} for k, v in manifest["sha256"].items()}
            files = manifest["files"].items()
            is_ours = all(is_plain(name) and isinstance(one, dict) for name, one in files)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        is_ours = False
    if not is_ours:
        raise ValueError(f"{path} is damaged, or is not that of a {format}.")
    if is_newer:
        raise ValueError(
            f"{path.parent} has format version {manifest['version']}, which needs a newer "
            "merlin-loader."
        )
    return manifest


def visible_files(folder: Path) -> list[str]:
    names = (path.name for path in folder.iterdir() if path.is_file())
    return sorted(name for name in names if name != MANIFEST and not name.startswith("."))


def is_plain(name: str) -> bool:
    """Whether a manifest may list `name`: none may lead out of its folder."""
    return name == Path(name).name and name not in ("", "..")


def records_of(paths: Iterable[Path]) -> dict[str, Record]:
    """Also puts the files on disk, since reading them fits into the time that the disk takes."""
    paths = list(paths)
    with ThreadPoolExecutor(1) as disk, ThreadPoolExecutor(_THREADS) as readers:
        flushed, records = disk.map(flush, paths), list(readers.map(_record_of, paths))
        return {path.name: one for path, one, _ in zip(paths, records, flushed, strict=True)}


@contextlib.contextmanager
def open_checked(path: Path, record: Record) -> Iterator[IO[bytes]]:
    """The very file that was found to match `record`, whatever takes its name afterwards."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(path, "rb")) if path.is_file() else None
        if file is None or not matches(record, _blocks_of(file)):
            raise ValueError(
                f"{path} is missing, or has changed since it was saved. Copy the whole folder "
                "again, or load it anew."
            )
        file.seek(0)
        yield file


def matches(record: Record, blocks: Iterable[bytes | memoryview]) -> bool:
    """Whether `blocks` are the contents that `record` describes."""
    if "sha256" not in record:
        return record.items() <= _measure(blocks).items()
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return bool(digest.hexdigest() == record["sha256"])


def _record_of(path: Path) -> Record:
    with open(path, "rb", buffering=0) as file:
        return _measure(_blocks_of(file))


def _blocks_of(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(_BLOCK_BYTES), b"")


def _measure(blocks: Iterable[bytes | memoryview]) -> Record:
    size = crc = 0
    for block in blocks:
        size, crc = size + len(block), zlib.crc32(block, crc)
    return {"size": size, "crc32": crc}


def _text(manifest: Manifest) -> str:
    return json.dumps(manifest, indent=1) + "\n"


def seal_data(folder: Path) -> None:
    """Seal a folder of Parquet files that we wrote, so that it shows when one is lost."""
    seal(folder, _DATA_HEADER, _DATA_MANIFEST)


def check_complete(filesystem: fsspec.AbstractFileSystem, found: Container[str], path: str) -> None:
    """If `path` is from `seal_data`, refuse a search that `found` only some of its files.

    Users may add files or write them again, and the pages have checksums of their own.
    """
    if not path.endswith(f"/{_DATA_MANIFEST}"):
        return
    folder = path.removesuffix(f"/{_DATA_MANIFEST}")
    content = retry(lambda: filesystem.cat_file(path))
    try:
        names = list(json.loads(content)["files"])
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            f"{without_secrets(path)} is damaged. Copy the whole folder again, or delete that file."
        ) from None
    missing = [name for name in names if f"{folder}/{name}" not in found]
    if 0 < len(missing) < len(names):  # With none of them, the folder has been put to other use.
        raise FileNotFoundError(
            f"{without_secrets(folder)} lacks {len(missing):,} of the {len(names):,} files that "
            f"were written there, such as {missing[0]}. Copy or write it again. To read the rest, "
            f"delete its {_DATA_MANIFEST}."
        )
