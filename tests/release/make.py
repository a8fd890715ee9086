"""Made the files in stored/, by running release 0.1.0 (commit e5a5c48).

    git worktree add ../release e5a5c48
    PYTHONPATH=../release python tests/release/make.py [interface data states graphs models]

They stand for what users have stored, so never make them again with later code. The pickles
are kept as 3de99fc wrote them out again: see make_operators.py.
"""

import contextlib
import enum
import gzip
import importlib
import inspect
import itertools
import json
import os
import pickle
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import merlin.loader

RELEASE = Path(merlin.loader.__file__).parents[2]
sys.path.insert(0, str(Path(__file__).parents[2]))  # For `tests`, now that the release is in.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")

from tests.release import graphs, interface, models, sources  # noqa: E402
from tests.release.sources import DATA, STORED  # noqa: E402

SPECIAL = "len iter next enter exit getitem setitem contains add radd sub rshift rrshift array"
SPECIAL_METHODS = {f"__{name}__" for name in SPECIAL.split()}


def write_json(name, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(each)}" for key, each in entries.items())
    (STORED / name).write_text(f"{{\n{lines}\n}}\n")


def make_interface():
    pages = [RELEASE / "README.md", *RELEASE.glob("docs/*.md")]
    documented = set(re.findall(r"\b[A-Za-z]\w*", " ".join(map(Path.read_text, pages))))
    entries = {}
    for module in map(
        importlib.import_module, [*interface.PLAIN_MODULES, *interface.FRAMEWORK_MODULES]
    ):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            is_enum = isinstance(value, enum.EnumType)
            entries[path] = "readable" if is_enum else interface.parameters(value)
            bases = value.__mro__ if inspect.isclass(value) else ()
            ours = {key for base in bases if "merlin" in base.__module__ for key in vars(base)}
            wanted = set(value.__members__) if is_enum else ours & (documented | SPECIAL_METHODS)
            entries |= {f"{path}.{key}": interface.member(value, key) for key in sorted(wanted)}
    write_json("interface.json", entries)
    write_json("flags.json", interface.flags())


def make_data():
    table = sources.table()
    records = table.to_pylist()
    for folder in (DATA / "parts", DATA / "days", STORED / "tables"):
        folder.mkdir(parents=True, exist_ok=True)

    def text(records, sep):
        cells = [[*plain, "|".join(map(str, seen))] for *plain, seen in map(dict.values, records)]
        return "".join(sep.join(map(str, line)) + "\n" for line in [table.column_names, *cells])

    for part in range(2):
        pq.write_table(table[60 * part :][:60], DATA / f"parts/{part}.parquet", row_group_size=20)
        (DATA / f"days/{part}.csv").write_text(text(records[60 * part :][:60], ","))
    (DATA / "rows.csv").write_text(text(records, ","))
    (DATA / "rows.tsv.gz").write_bytes(gzip.compress(text(records, "\t").encode(), mtime=0))
    (DATA / "rows.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    for name, new in {"rows.arrow": pa.ipc.new_file, "stream.arrow": pa.ipc.new_stream}.items():
        with new(DATA / name, table.schema) as writer:
            writer.write_table(table, max_chunksize=35)
    for part, (day, city) in enumerate(itertools.product([2, 10], ["Lima", "Oslo"])):
        (folder := DATA / f"hive/day={day}/city={city}").mkdir(parents=True, exist_ok=True)
        rows = table.select(["row", "price"])[30 * part :][:30]
        pq.write_table(rows, folder / "0.parquet", row_group_size=15)
    np.save(STORED / "tables/vectors.npy", graphs.VECTORS)


def make_states():
    entries = {}
    for name, source in sources.SOURCES.items():
        with tempfile.TemporaryDirectory() as folder:
            loader = sources.loader(source(Path(folder)))
            loader.set_epoch(1)
            steps = iter(loader)
            seen = sources.rows([next(steps), next(steps)])
            state = loader.state_dict()
            rest, following = sources.rows(steps), sources.rows(loader)
            entries[name] = {"state": state, "seen": seen, "rest": rest, "next epoch": following}
    write_json("states.json", entries)


def make_graphs():
    entries = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _write_tables()
        for library, build in graphs.GRAPHS.items():
            (STORED / "graphs" / library).mkdir(parents=True, exist_ok=True)
            for name, graph in build().items():
                if name == "table-mapped":  # The pickle would hold this machine's path.
                    graph[0]._table._path = "vectors.npy"
                entry = graphs.outputs(graph)  # First, since use fills an operator's caches.
                pickled = pickle.dumps(graph, protocol=4)
                assert graphs.outputs(pickle.loads(pickled)) == entry
                entries[f"{library}/{name}"] = entry
                (STORED / f"graphs/{library}/{name}.pickle").write_bytes(pickled)
    write_json("graphs.json", entries)


def _write_tables():
    vectors, codes, words = graphs.VECTORS, graphs.CODES, graphs.WORDS
    np.save("vectors.npy", vectors)
    np.save("codes.npy", codes)
    np.savez("vectors.npz", id=codes, vectors=vectors)
    pq.write_table(pa.table({"id": codes, "vector": vectors.tolist()}), "vectors.parquet")
    pq.write_table(pa.table({"city": ["Pune", "Oslo"]}), "cities.parquet")
    Path("words.txt").write_text("\n".join(words))
    lines = (f"{word} {x} {y}\n" for word, (x, y) in zip(words, vectors, strict=True))
    Path("words.vec").write_text("".join(lines))


def make_models():
    import keras
    import torch

    from merlin.loader.sharded import ShardedEmbedding

    entries = {}
    tables = ShardedEmbedding(models.features(), models.OPTIMIZER, shards=3)
    models.two_steps(models.numpy_step, tables)
    (STORED / "tables.pickle").write_bytes(pickle.dumps(tables, protocol=4))
    entries["tables.pickle"] = models.two_steps(models.numpy_step, tables)

    torch.manual_seed(0)
    model = models.torch_model()
    models.two_steps(models.torch_step, model)
    torch.save(model.state_dict(), STORED / "state_dict.pt")
    entries["state_dict.pt"] = models.two_steps(models.torch_step, model)
    models.torch_backward(model)  # Gradients that wait for a step are saved too.
    torch.save(model, STORED / "model.pt")
    entries["model.pt"] = models.two_steps(models.torch_step, model)

    keras.utils.set_random_seed(0)
    model = models.keras_model()
    models.two_steps(models.keras_step, model)
    model.save(STORED / "model.keras")
    entries["model.keras"] = models.two_steps(models.keras_step, model)
    write_json("models.json", entries)


if __name__ == "__main__":
    if (RELEASE / "tests/release").exists():
        sys.exit("This is later code. Put the release on PYTHONPATH.")
    STORED.mkdir(exist_ok=True)
    for part in sys.argv[1:] or ["interface", "data", "states", "graphs", "models"]:
        globals()[f"make_{part}"]()
