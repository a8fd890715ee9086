import errno
import gzip
import zipfile

import fsspec
import pytest

from merlin.loader.errors import TextError
from merlin.loader.storage import remote
from merlin.loader.storage.file import File, locate
from merlin.loader.storage.text import TextFile

TEXT = "name\ncafé\n电影\n"


@pytest.fixture
def saved(tmp_path):
    def saved(content, encoding=None):
        (tmp_path / "a").write_bytes(content)
        return TextFile(File.at(*locate(tmp_path / "a", None)), encoding)

    return saved


def in_blocks(text):
    return b"".join(block.data for block in text.blocks(4)).decode()


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_unicode_is_recognised_with_or_without_a_mark(saved, mark, encoding, pack):
    text = saved(pack((mark + TEXT).encode(encoding)))
    assert text.read(100) + "\n" == in_blocks(text) == TEXT


def test_one_zero_byte_does_not_overrule_a_given_encoding(saved):
    assert in_blocks(saved("一级分类\n".encode("utf-16-le"), "utf-16-le")) == "一级分类\n"


@pytest.mark.parametrize(
    ("word", "encoding"), [("Dvořák", "cp1250"), ("м", "cp1251"), ("Café", "mac_roman")]
)
def test_an_encoding_of_eight_bits_is_never_guessed(saved, monkeypatch, word, encoding):
    monkeypatch.setattr("merlin.loader.storage.text._CHUNK_BYTES", 16)
    content = "name\r\n" * 20 + f"{word}\n"
    with pytest.raises(TextError, match=r"line 21 is not UTF-8.*encoding="):
        in_blocks(saved(content.encode(encoding)))
    assert in_blocks(saved(content.encode(encoding), encoding)) == content


def test_characters_may_span_chunks_but_the_file_may_not_end_within_one(saved, monkeypatch):
    monkeypatch.setattr("merlin.loader.storage.text._CHUNK_BYTES", 16)
    content = "a€😀é\n" * 20
    assert in_blocks(saved(content.encode())) == content
    with pytest.raises(TextError, match="line 21 is not UTF-8"):
        in_blocks(saved(content.encode() + "€".encode()[:2]))


def test_a_given_encoding_is_never_overruled_and_its_mark_is_dropped(saved):
    assert in_blocks(saved("ÿþ\n".encode("latin-1"), "latin-1")) == "ÿþ\n"
    assert in_blocks(saved(TEXT.encode("utf-8-sig"), "utf-8")) == TEXT


def test_the_limit_counts_unpacked_bytes(saved):
    with pytest.raises(TextError, match="larger than the limit of 1 MiB"):
        saved(gzip.compress(b" " * 2**21)).read(2**20)


def test_a_member_of_an_archive_is_read_by_its_url(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.txt", TEXT)
    file = File.at(*locate(f"zip://a.txt::file://{tmp_path}/a.zip", None))
    assert TextFile(file).read(100) == TEXT.strip()


@pytest.mark.parametrize(
    "failure", [OSError("down"), EOFError("down"), TimeoutError("down"), OSError(errno.EIO, "down")]
)
def test_whatever_a_store_raises_is_not_blamed_on_the_file(monkeypatch, failure):
    class Failing(fsspec.AbstractFileSystem):
        def _open(self, *_, **__):
            raise failure

    monkeypatch.setattr(remote, "RETRY_DELAYS", (0,))
    with pytest.raises(OSError, match="down") as error:
        TextFile(File(Failing(), "a.txt", 5, None)).read(100)
    assert not remote.is_damage(error.value)
