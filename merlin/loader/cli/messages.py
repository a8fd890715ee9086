"""Errors and warnings as single lines, whose remedies are flags and not Python."""

import contextlib
import re
import warnings
from collections.abc import Iterator

from merlin.loader.cli.flags import SOURCE_FLAGS
from merlin.loader.progress import print_above_bars
from merlin.loader.storage.urls import without_secrets

_OPTIONS = "|".join([*SOURCE_FLAGS, "overwrite"])
# The library names a remedy as a keyword argument, whatever the sentence around it.
_AS_FLAGS = [
    (re.compile(rf"(?<![^ (]){python}"), flag)
    for python, flag in [
        (rf"({_OPTIONS})=True", r"--\1"),
        (rf"({_OPTIONS})=False", r"--no-\1"),
        (r"names=\[\.\.\.\]", "--names A,B,..."),
        (r"dtypes=\{'(.+?)': \.\.\.\}", r"--dtypes '\1=TYPE'"),
        (r"time_format=\{'(.+?)': \.\.\.\}", r"--time_format '\1=FORMAT'"),
        (r"dtypes=\{'(.+?)': str\}", r"--dtypes '\1=string'"),
        (r"dtypes=\{'(.+?)': '(.+?)'\}", r"--dtypes '\1=\2'"),
        (rf"({_OPTIONS})=(?=[\"'\d])", r"--\1 "),
        (rf"({_OPTIONS})=(?=[ .,)]|$)", r"--\1"),
        *(
            (f"(--|--no-){name}", rf"\1{name.replace('_', '-')}")
            for name in SOURCE_FLAGS
            if "_" in name
        ),
    ]
]


def report(level: str, message: str) -> None:
    for python, flag in _AS_FLAGS:
        message = python.sub(flag, message)
    line = printable(re.sub(r"\s*\n\s*", " ", without_secrets(message).strip()))
    print_above_bars(f"merlin-loader: {level}: {line}")


def describe_error(error: Exception) -> str:
    sentences = [str(error).strip() or type(error).__name__, *getattr(error, "__notes__", ())]
    return " ".join(f"{sentence.removesuffix('.')}." for sentence in sentences)


def printable(text: str) -> str:
    """Text from a file must not break a line, or steer the terminal."""
    if text.isprintable():
        return text
    return "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)


@contextlib.contextmanager
def warnings_as_lines() -> Iterator[None]:
    seen: set[str] = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            report("warning", str(message))

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
