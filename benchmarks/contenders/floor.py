"""Not a loader: pyarrow only decoding the row groups, on all cores."""

import os
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq

from benchmarks.workloads import GROUPS_PER_FILE


def prepare(workload):
    footers = {path: pq.read_metadata(path) for path in workload.files}
    groups = [(path, group) for path in footers for group in range(GROUPS_PER_FILE)]
    pool = ThreadPoolExecutor(os.cpu_count())

    def decode(place):
        path, group = place
        with pq.ParquetFile(path, metadata=footers[path], pre_buffer=False) as file:
            return {}, range(file.read_row_group(group, use_threads=False).num_rows)

    return lambda: pool.map(decode, groups)
