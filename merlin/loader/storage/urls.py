"""Keeps the secrets of URLs out of all that is shown or stored."""

import contextlib
import os
import re
from collections.abc import Iterator

# A password may hold any character, and keys for S3 often have a "/". But digits are a port.
_USER = re.compile(r"(?<=://)(?:[^\s/?:\[]*:(?!\d+[/?]|:)\S*?@)?(?:[^\s/?]*@)?")
_QUERY = re.compile(r"""(://[^\s'"?]*)\?[^\s'"]*?(?=[.,;:)]?(?:[\s'"]|$))""")


def without_secrets(text: str | os.PathLike[str]) -> str:
    """`text` without the user, password and query of its URLs, whatever their scheme."""
    return _QUERY.sub(r"\1", _USER.sub("", os.fspath(text)))


@contextlib.contextmanager
def secrets_hidden() -> Iterator[None]:
    """Takes them out of any error that passes, whoever worded it, and out of its causes."""
    try:
        yield
    except Exception as error:
        if _clean(error):
            raise
        raise OSError(without_secrets(f"{type(error).__name__}: {error}")) from None


def _clean(error: BaseException) -> bool:
    """False if it words its message from something that cannot be changed."""
    error.args = tuple(map(_shown, error.args))
    if hasattr(error, "__notes__"):
        error.__notes__ = list(map(without_secrets, error.__notes__))
    if isinstance(error, OSError):
        for name in "filename", "strerror":
            if (value := getattr(error, name)) is not None:
                setattr(error, name, _shown(value))
    if not all(_clean(cause) for cause in {error.__cause__, error.__context__} if cause):
        error.__cause__ = error.__context__ = None
    return without_secrets(str(error)) == str(error)


def _shown(value: object) -> object:
    return without_secrets(value) if isinstance(value, str) else value
