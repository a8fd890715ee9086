import gzip
import runpy
from pathlib import Path

from merlin.loader import LoaderBase, ops

EXAMPLE = Path(__file__).parents[2] / "examples" / "criteo.py"


def test_an_id_has_one_bucket_whatever_else_its_day_holds(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    read_criteo, buckets = runpy.run_path(str(EXAMPLE))["read_criteo"], []
    for other in "68fd1e64", "87654321":
        rows = ("\t".join(["1"] * 14 + [id] * 26) + "\n" for id in ("12345678", other))
        (day := tmp_path / f"day_{other}.gz").write_bytes(gzip.compress("".join(rows).encode()))
        hashed = ["C1"] >> ops.HashBucket(10**6)
        features, _ = next(LoaderBase(read_criteo([day]), 2, transforms=hashed))
        buckets.append(features["C1"].to_list())
    assert buckets[0][0] == buckets[1][0] != buckets[1][1]
