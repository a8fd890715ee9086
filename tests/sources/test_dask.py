import os
import pickle
import signal

import numpy as np
import pytest

from merlin.loader import Dataset, LoaderBase
from tests.dataset.reading import ids, notes, read
from tests.processes import dask_client

pytestmark = pytest.mark.heavy


@pytest.fixture
def frame():
    pandas, dask = pytest.importorskip("pandas"), pytest.importorskip("dask.dataframe")
    return dask.from_pandas(pandas.DataFrame({"id": range(1003), "name": "x"}), npartitions=20)


@pytest.fixture
def client():
    with dask_client() as client:
        yield client


def epoch(loader):
    return [row for features, _ in loader for row in features["id"].to_list()]


def test_partitions_have_exact_lengths_and_types_even_when_some_are_empty(frame):
    frame = frame[frame["id"] >= 900].map_partitions(
        lambda part: part.assign(list=[[row] for row in part["id"]])
    )
    dataset = pickle.loads(pickle.dumps(Dataset(frame)))
    rows = list(range(900, 1003))
    assert read(dataset, 50) == {"id": rows, "name": ["x"] * 103, "list": [[row] for row in rows]}


def test_a_projection_of_files_is_read_once(frame, tmp_path):
    frame.to_parquet(tmp_path)
    lazy = pytest.importorskip("dask.dataframe").read_parquet(tmp_path)[["id"]]
    assert ids(Dataset(lazy)) == ids(Dataset(tmp_path, columns="id")) == list(range(1003))


def test_ranks_and_resuming_give_every_row_once(frame):
    dataset, seen = Dataset(frame), []
    for rank in range(2):
        loader = LoaderBase(dataset, 50, shuffle=True, global_size=2, global_rank=rank)
        with loader:
            seen += epoch(next(loader) for _ in range(3))
            state = loader.state_dict()
    loader = LoaderBase(Dataset(frame), 64, shuffle=True)
    loader.load_state_dict(state)
    assert sorted(seen + epoch(loader)) == list(range(1003))


def test_a_partition_whose_length_changes_is_an_error(frame, tmp_path):
    flag = tmp_path / "shrink"
    dataset = Dataset(frame.map_partitions(lambda part: part.iloc[int(flag.exists()) :]))
    flag.touch()
    with pytest.raises(ValueError, match="Found 50 rows where there were 51") as error:
        read(dataset)
    assert "partition 0 of the Dask frame" in notes(error)


def test_a_read_sends_the_cluster_only_its_partition(frame, client, monkeypatch):
    sent, compute, dataset = [], client.compute, Dataset(frame)
    with monkeypatch.context() as patch:
        patch.setattr(client, "compute", lambda tasks: sent.extend(tasks) or compute(tasks))
        assert epoch(LoaderBase(dataset, 100)) == list(range(1003))
    assert 0 < max(len(task.dask) for task in sent) < frame.npartitions
    assert epoch(LoaderBase(frame.repartition(npartitions=2).persist(), 100)) == list(range(1003))


def test_an_epoch_survives_the_death_of_a_worker(frame, client, monkeypatch):
    frame = frame.map_partitions(lambda part: part.assign(pid=os.getpid()))
    dataset = Dataset(frame)
    loader = LoaderBase(dataset, 20, shuffle=True, buffer_size=2_000)
    workers = list(client.run(os.getpid).values())
    batches = []
    for step, (features, _) in enumerate(loader):
        batches.append(features)
        if step == 2:
            os.kill(workers[0], signal.SIGKILL)
    assert sorted(np.concatenate([batch["id"] for batch in batches])) == list(range(1003))
    assert os.getpid() not in np.concatenate([batch["pid"] for batch in batches])

    monkeypatch.setattr("merlin.loader.cluster.WORKERLESS_SECONDS", 0.1)
    client.wait_for_workers(2)
    client.cluster.scale(0)
    client.retire_workers(list(client.nthreads()))
    with pytest.raises(TimeoutError, match="no workers"):
        epoch(loader)
