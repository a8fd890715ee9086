from typing import NamedTuple

import pytest

from merlin.loader.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, and checks its status and the form of any error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))

    def run(*words, status=0):
        try:
            code = main([str(word) for word in words])
        except SystemExit as stop:
            code = stop.code
        result = Result(code, *capsys.readouterr())
        assert result.status == status, result.err
        if status in (1, 2):
            assert result.out == ""
            assert result.err.startswith("merlin-loader: error: ")
            assert result.err.count("\n") == 1
        return result

    return run
