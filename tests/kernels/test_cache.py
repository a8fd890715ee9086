"""Whatever is wrong with the cache of compiled kernels, the job goes on with the right code."""

import contextlib
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import merlin.loader


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Defines a kernel afresh, as a new process would."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))

    def define(result=1):
        source = f"@kernel\ndef answer():\n    return {result}\n"
        path = tmp_path / "answers.py"
        if not path.exists() or source not in path.read_text():
            path.write_text(f"from merlin.loader.kernels.compiler import kernel\n{source}")
        return runpy.run_path(str(path), run_name="__main__")["answer"]

    return define


@contextlib.contextmanager
def room_for(size):
    """Writing more than `size` bytes to a file fails, as it does on a full disk."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def run(kernel):
    """Its result, and whether it came from the cache."""
    return kernel(), bool(kernel.stats.cache_hits)


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda data: data[:-20], flip_a_bit])
def test_a_damaged_file_is_compiled_again_and_replaced(define, tmp_path, damage):
    define()()
    [path] = tmp_path.rglob("*.kernel")
    path.write_bytes(damage(path.read_bytes()))
    assert [run(define()), run(define())] == [(1, False), (1, True)]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("room", [0, 500])
def test_a_full_disk_leaves_no_older_code_in_a_kernels_place(define, room):
    define()()
    changed = define(22)
    with room_for(room):
        assert changed() == 22
    assert run(define(22)) == (22, False)


def test_each_processor_and_version_of_numba_has_a_file_of_its_own(define, tmp_path, monkeypatch):
    define()()
    for name, other in {
        "numba.__version__": "0.0",
        "numba.core.codegen.CPUCodegen.magic_tuple": lambda _: ("other", "cpu", "+features"),
    }.items():
        with monkeypatch.context() as patch:
            patch.setattr(name, other)
            assert [run(define()), run(define())] == [(1, False), (1, True)]
    assert run(define()) == (1, True)
    assert len(list(tmp_path.rglob("*.kernel"))) == 3


@pytest.mark.heavy
def test_an_upgrade_reaches_a_kernel_that_calls_the_changed_file(tmp_path):
    """In a copy of the package, whose `__init__` is emptied so that it starts quickly."""
    package, copy = Path(merlin.loader.__file__).parent, tmp_path / "merlin" / "loader"
    shutil.copytree(package, copy, ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "__init__.py").write_text("")
    header = "from merlin.loader.kernels.compiler import inline, kernel\n"
    (copy / "kernels" / "outer.py").write_text(
        f"{header}from .inner import inner\n@kernel\ndef outer():\n    return inner()\n"
    )
    command = [sys.executable, "-Bc", "from merlin.loader.kernels.outer import *; print(outer())"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path)}
    for result in 1, 2:
        inner = f"{header}@inline\ndef inner():\n    return {result}\n"
        (copy / "kernels" / "inner.py").write_text(inner)
        assert int(subprocess.check_output(command, cwd=tmp_path, env=environment)) == result
        assert len(list(tmp_path.rglob("*.kernel"))) == 1
