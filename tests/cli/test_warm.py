"""`merlin-loader warm` leaves nothing for a first run to compile."""

import sys
from importlib.util import find_spec

import pytest

from merlin.loader.cli import main, samples, warm
from merlin.loader.kernels import cache, count
from merlin.loader.kernels.compiler import _Kernel, kernel

pytestmark = pytest.mark.heavy


def test_the_samples_call_every_kernel(monkeypatch):
    pytest.importorskip("duckdb")
    unused = set()

    def noted(compiled):
        class Noted:
            def __call__(self, *arguments):
                unused.discard(compiled)
                return compiled(*arguments)

            def __getattr__(self, name):
                return getattr(compiled, name)

        unused.add(compiled)
        return Noted()

    for module in [one for name, one in sys.modules.items() if name.startswith("merlin.loader")]:
        for name, value in list(vars(module).items()):
            if type(value) is _Kernel:
                monkeypatch.setattr(module, name, noted(value))
    assert len(unused) > 30
    samples.main()
    assert [f"{one.__module__}.{one.__name__}" for one in unused] == []


@pytest.fixture
def sample(tmp_path, monkeypatch):
    """In place of the samples, which take a minute."""
    monkeypatch.setattr(warm, "_SAMPLES", "one_sample")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    return tmp_path / "one_sample.py"


def test_another_processor_of_the_family_loads_what_was_compiled(sample, monkeypatch, capsys):
    sample.write_text("from merlin.loader.kernels.count import *; CountTable().items()")
    assert main(["warm"]) == 0
    assert capsys.readouterr().out.startswith(f"1 kernel in {cache.writable_folder()}")
    [path] = sample.parent.rglob("*.kernel")
    assert path.stat().st_mode & 0o004  # An image is built by one user and run by another.
    codegen = "numba.core.codegen.CPUCodegen.magic_tuple"
    triple = cache.cpu_target.target_context.codegen().magic_tuple()[0]
    monkeypatch.setattr(codegen, lambda _: (triple, "other", "+features"))
    monkeypatch.setattr(count, "_collect", fresh := kernel(count._collect.py_func))
    count.CountTable().items()
    assert fresh.stats.cache_hits


def test_it_warms_the_installed_package_and_not_a_checkout_that_it_is_run_in(sample, monkeypatch):
    (checkout := sample.parent / "checkout/merlin/loader").mkdir(parents=True)
    (checkout / "__init__.py").touch()
    monkeypatch.chdir(checkout.parents[1])
    sample.write_text(
        "from importlib.util import find_spec\n"
        f"assert find_spec('merlin.loader').origin == {find_spec('merlin.loader').origin!r}"
    )
    assert main(["warm"]) == 0


def test_a_failure_fails_the_build(sample, monkeypatch, capsys):
    sample.write_text("raise MemoryError('No room.')")
    assert main(["warm"]) == 1
    assert "could not be compiled: MemoryError: No room." in capsys.readouterr().err
    monkeypatch.setattr("numba.config.CACHE_DIR", str(sample))
    assert main(["warm"]) == 1
    assert "Set NUMBA_CACHE_DIR" in capsys.readouterr().err
