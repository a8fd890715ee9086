"""Whatever is wrong with the cache of compiled kernels, the job goes on."""

import contextlib
import runpy
import sys

import pytest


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


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", [lambda _: b"", lambda data: data[:-20], lambda _: b"\0" * 99])
def test_a_damaged_file_is_compiled_again_and_replaced(define, tmp_path, suffix, damage):
    define()()
    [path] = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    kernels = [define(), define()]
    assert [(kernel(), len(kernel.stats.cache_hits)) for kernel in kernels] == [(1, 0), (1, 1)]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("fits_the_index", [False, True])
def test_a_full_disk_leaves_no_older_code_in_a_kernels_place(define, tmp_path, fits_the_index):
    define()()
    [index] = tmp_path.rglob("*.nbi")
    changed = define(22)
    with room_for(index.stat().st_size + 100 if fits_the_index else 0):
        assert changed() == 22
    assert define(22)() == 22
