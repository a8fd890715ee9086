"""The read-ahead loop over Vortex's own format, to which the files are converted first."""

from pathlib import Path

import pyarrow.parquet as pq
import vortex

from benchmarks.contenders import read_ahead_loop


def converted(path):
    return Path(path).with_suffix(".vortex")


def read(path):
    return vortex.open(str(converted(path))).to_arrow().read_all()


def prepare(workload):
    for path in workload.files:
        if not converted(path).exists():
            vortex.io.write(pq.read_table(path), str(converted(path)))
    return read_ahead_loop.prepare(workload, read)
