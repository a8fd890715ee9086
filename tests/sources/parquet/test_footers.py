"""Footers that pyarrow aborts the process for, if it is asked about their chunks."""

import base64
import contextlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, LoaderBase
from tests.dataset.reading import ids, notes, write


def test_an_encrypted_column_is_named_and_the_others_can_be_read(tmp_path):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class PlainKeys(encryption.KmsClient):
        def wrap_key(self, key, master):
            return base64.b64encode(key).decode()

    settings = encryption.EncryptionConfiguration(
        footer_key="footer", column_keys={"key": ["secret"]}, plaintext_footer=True
    )
    factory = encryption.CryptoFactory(lambda _: PlainKeys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    columns = {"id": range(9), "secret": range(9)}
    path = write(tmp_path / "a.parquet", columns, encryption_properties=properties)
    assert ids(Dataset(path, columns=["id"])) == list(range(9))
    with pytest.raises(OSError, match="decrypt") as error:
        list(LoaderBase(path, 4))
    assert "column 'secret'" in notes(error)
    assert str(path) in notes(error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bit", [1, 2, 16])
def test_no_flipped_bit_in_a_footer_ends_the_process(tmp_path, bit):
    whole = write(tmp_path / "whole.parquet", {"id": range(4)}, store_schema=False)
    content, size, opened = whole.read_bytes(), pq.read_metadata(whole).serialized_size, 0
    for place in range(len(content) - 8 - size, len(content) - 8):
        damaged = bytearray(content)
        damaged[place] ^= bit
        (path := tmp_path / f"{place}.parquet").write_bytes(damaged)
        with contextlib.suppress(OSError, ValueError, KeyError, pa.ArrowException):
            Dataset(path, filters=[("id", ">", 1)])
            opened += 1
    assert 0 < opened < size
