import pytest

from merlin.loader.storage.urls import without_secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://bob:pw@host:80/a.csv?token=1&b=2", "https://host:80/a.csv"),
        ("https://TOKEN@host/a", "https://host/a"),
        ("ftp://bob:p?@w@host/a", "ftp://host/a"),
        ("s3://KEY:/se/cret@bucket/a", "s3://bucket/a"),
        ("zip://a.csv::sftp://bob:pw@host/a.zip", "zip://a.csv::sftp://host/a.zip"),
        ("http://host:80?mail=a@b&token=1", "http://host:80"),
        ("No abfs://c/a?sig=1. Or 'gs://c/b?x=1', then?", "No abfs://c/a. Or 'gs://c/b', then?"),
        ("hf://datasets/shop/clicks@v2/a", None),
        ("http://host:80/@bob/a", None),
        ("http://[::1]:80/a@b", None),
        ("/data/a:b@c/what?.csv", None),
    ],
)
def test_the_user_password_and_query_go_and_the_rest_stays(text, shown):
    assert without_secrets(text) == (shown or text)
