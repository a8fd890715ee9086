"""Made the files in stored/3de99fc/, by running that commit.

    git worktree add ../release 3de99fc
    PYTHONPATH=../release python tests/release/make_operators.py

They stand for what users have stored, so never make them again with later code.
"""

import contextlib
import json
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import merlin.loader
from merlin.loader import Workflow

RELEASE = Path(merlin.loader.__file__).parents[2]
sys.path.insert(0, str(Path(__file__).parents[2]))  # For `tests`, now that the release is in.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")

from tests.release import operators  # noqa: E402
from tests.release.sources import STORED  # noqa: E402

FOLDER = STORED / "3de99fc"


def make_operators():
    entries = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, (data, graph) in operators.graphs().items():
            Path(f"{name}.pickle").write_bytes(pickle.dumps(graph, protocol=4))
            entries[name] = {"data": data, "loaded": operators.fitted(graph, data)}
            with contextlib.suppress(TypeError, ValueError):  # It cannot be fitted, or saved.
                Workflow(graph).fit(operators.DATA[data]()).save(name)
            if Path(name).exists():
                workflow = Workflow.load(name, operators=operators.SUBCLASSES)
                assert operators.loaded(workflow, data) == entries[name]["loaded"]
                entries[name]["served"] = operators.served(workflow, data)
        shutil.make_archive(f"{FOLDER}/operators", "gztar", owner="root", group="root")
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(each)}" for key, each in entries.items())
    (FOLDER / "operators.json").write_text(f"{{\n{lines}\n}}\n")


def make_pickles():
    """Takes those of e5a5c48 through the upgrade step, so their pinned values still hold."""
    import torch

    import tests.conftest  # noqa: F401 (It adds the device of array-api-strict.)

    old = RELEASE / "tests/release/stored"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(old / "tables"):
        for path in old.glob("graphs/*/*.pickle"):
            graph = pickle.loads(path.read_bytes())
            if path.stem == "negatives-weighted":
                graph = [graph[0].with_arguments(weights=[1, 5, 2, 0, 9, 3])]
            if path.stem == "table-mapped":  # The pickle would hold this machine's path.
                graph[0]._builtin_arguments["embeddings"] = "vectors.npy"
            (new := Path(folder, path.parent.name, path.name)).parent.mkdir(exist_ok=True)
            new.write_bytes(pickle.dumps(graph, protocol=4))
        shutil.make_archive(f"{FOLDER}/graphs", "gztar", folder, owner="root", group="root")
    tables = pickle.loads((old / "tables.pickle").read_bytes())
    (FOLDER / "tables.pickle").write_bytes(pickle.dumps(tables, protocol=4))
    torch.save(torch.load(old / "model.pt", weights_only=False), FOLDER / "model.pt")


if __name__ == "__main__":
    if (RELEASE / "merlin/loader/graph/migrations.py").exists():
        sys.exit("This is later code. Put the release on PYTHONPATH.")
    FOLDER.mkdir(exist_ok=True)
    for part in sys.argv[1:] or ["operators", "pickles"]:
        globals()[f"make_{part}"]()
