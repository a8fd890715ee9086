import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import merlin.loader

PACKAGE = Path(merlin.loader.__file__).parent
OPTIONAL = {"torch", "tensorflow", "keras", "jax", "pandas", "dask", "polars", "cupy", "s3fs"}
PERMUTE = """
from merlin.loader.kernels import hashing
print(sorted(hashing.permutation(3, 1).tolist()), len(hashing._shuffle.stats.cache_hits))
"""


def python(code, **options):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_importing_brings_in_nothing_optional():
    code = "import sys, merlin.loader.ops, merlin.loader.sharded; print(*sys.modules)"
    assert OPTIONAL.isdisjoint(python(code).split())


def test_a_pyarrow_that_refuses_numpy_1_is_answered_with_the_remedy():
    pytest.importorskip("pyarrow", "26")
    code = "import numpy; numpy.__version__ = '1.26.4'; import merlin.loader"
    failed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'pyarrow<26'" in failed.stderr


def test_the_changelog_begins_with_this_version():
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text()
    assert changelog.split("\n## ")[1].startswith(f"{merlin.loader.__version__}\n")


def test_the_public_names_are_the_documented_ones():
    expected = "BaseOperator Batch ColumnSchema ColumnSelector Dataset Expr LearningOperator"
    assert merlin.loader.__all__ == [
        *expected.split(),
        "ListColumn",
        "LoaderBase",
        "Operator",
        "ScalarColumn",
        "Schema",
        "Tags",
        "Vocabulary",
        "Workflow",
        "col",
        "count",
        "lit",
        "when",
    ]


@pytest.mark.heavy
@pytest.mark.parametrize("has_home", [True, False])
def test_a_read_only_install_works_and_caches_where_it_can(tmp_path, has_home):
    installed = tmp_path / "merlin" / "loader"
    shutil.copytree(PACKAGE, installed, ignore=shutil.ignore_patterns("*.kernel"))
    shutil.rmtree(installed / "kernels" / "__pycache__", ignore_errors=True)
    # A file in a folder's place stops root too, which permissions would not.
    (installed / "kernels" / "__pycache__").touch()
    (tmp_path / f"merlin-loader-kernels-{os.getuid()}").touch()
    home = tmp_path / "home"
    home.mkdir() if has_home else home.touch()
    kept = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment = kept | {"HOME": str(home), "XDG_CACHE_HOME": str(home / "cache")}
    environment["TMPDIR"] = str(tmp_path)
    runs = [python(PERMUTE, cwd=tmp_path, env=environment).strip() for _ in range(2)]
    assert runs == ["[0, 1, 2] 0", f"[0, 1, 2] {int(has_home)}"]
