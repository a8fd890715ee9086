"""A real S3 server on this machine, behind a layer that watches requests and spoils some."""

import gzip
import io
import logging
import pickle
import threading
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, LoaderBase, Schema
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.ops import EmbeddingOperator
from merlin.loader.storage import remote
from tests.dataset.reading import ids, notes, read
from tests.tables.reference import apply

pytestmark = pytest.mark.heavy


class Store:
    def __init__(self, application):
        self.application, self.lock = application, threading.Lock()
        self.reset()

    def reset(self):
        self.bucket, self.ranges, self.faults, self.barrier = uuid.uuid4().hex, [], [], None

    def __call__(self, environ, start_response):
        if span := environ.get("HTTP_RANGE"):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            with self.lock:
                self.ranges.append(last + 1 - first)
                fault = self.faults.pop(0) if self.faults else None
            if self.barrier:
                self.barrier.wait(20)
            if fault == "short":
                start_response("206 Partial Content", [("Content-Length", "1")])
                return [b"?"]
            if fault:
                start_response(f"{fault[0]} Fault", [("Content-Type", "application/xml")])
                return [f"<Error><Code>{fault[1]}</Code><Message>No</Message></Error>".encode()]
        with self.lock:
            return self.application(environ, start_response)

    def put(self, name, columns, **options):
        content = io.BytesIO()
        pq.write_table(pa.table(columns), content, **options)
        self.filesystem.pipe_file(f"{self.bucket}/{name}", content.getvalue())

    def dataset(self, name="", **options):
        return Dataset(f"s3://{self.bucket}/{name}", storage_options=self.options, **options)


@pytest.fixture(scope="module")
def server():
    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    store = Store(moto.create_backend_app("s3"))
    server = make_server("127.0.0.1", 0, store, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    store.options = {
        "key": "test",
        "secret": "test",
        "client_kwargs": {"endpoint_url": f"http://127.0.0.1:{server.server_port}"},
        # The client's own retries would hide the faults from ours.
        "config_kwargs": {"retries": {"total_max_attempts": 1}},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(s3fs.S3FileSystem, "retries", 1)
        patch.setattr(remote, "RETRY_DELAYS", (0.01,) * 3)
        store.filesystem = s3fs.S3FileSystem(**store.options, skip_instance_cache=True)
        yield store
    server.shutdown()


@pytest.fixture
def store(server):
    server.reset()
    server.filesystem.call_s3("create_bucket", Bucket=server.bucket)
    return server


def test_a_folder_a_glob_and_a_file_are_read(store):
    for day in 1, 2:
        store.put(f"data/day={day}/a.parquet", {"id": [day] * 5, "x": ["a"] * 5}, row_group_size=3)
    store.filesystem.pipe_file(f"{store.bucket}/data/_SUCCESS", b"")
    Schema(["id", "day"]).save(
        f"s3://{store.bucket}/data/schema.json", storage_options=store.options
    )
    rows = [1] * 5 + [2] * 5
    assert read(pickle.loads(pickle.dumps(store.dataset("data")))) == {"id": rows, "day": rows}
    assert ids(store.dataset("data/*/*.parquet", filters=[("day", "=", 2)])) == rows[5:]
    assert read(store.dataset("data/day=1/a.parquet")) == {"id": rows[:5]}
    assert read(store.dataset("data/day=1/a.parquet", columns="x"))["x"] == ["a"] * 5
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        store.dataset("absent")


def test_arrow_and_text_files_are_read(store, tmp_path):
    table = pa.table({"id": [1, 2]})
    for name, make in ("a.arrow", pa.ipc.new_file), ("b.arrow", pa.ipc.new_stream):
        with (
            store.filesystem.open(f"{store.bucket}/{name}", "wb") as file,
            make(file, table.schema) as writer,
        ):
            writer.write_table(table)
    store.filesystem.pipe_file(f"{store.bucket}/c.csv", b"id\n3\n")
    assert ids(store.dataset("*.arrow")) == [1, 2, 1, 2]
    assert ids(store.dataset("c.csv", cache_dir=tmp_path)) == [3]


def test_only_the_bytes_of_the_chosen_columns_are_fetched(store):
    noise = np.random.default_rng(0).random((3, 40_000))
    store.put(
        "a.parquet",
        dict(zip("abc", noise, strict=True)),
        row_group_size=20_000,
        use_dictionary=False,
    )
    dataset = store.dataset(columns=["a", "c"])
    assert len(store.ranges) == 1
    batch = contents_of(dataset).reader(dataset.schema).read(1)
    assert (batch["c"].values == noise[2, 20_000:]).all()
    assert store.ranges[1:] == [pytest.approx(8 * 20_000, rel=0.01)] * 2


def test_footers_and_reads_are_in_flight_together(store):
    for number in range(4):
        store.put(f"{number}.parquet", {"id": [number]})
    store.barrier = threading.Barrier(4)  # No request is answered until four are waiting.
    loader = LoaderBase(store.dataset(), 4, shuffle=True, num_threads=1)
    assert [sorted(features["id"].to_list()) for features, _ in loader] == [[0, 1, 2, 3]]
    assert not store.barrier.broken


def test_transient_faults_are_retried(store):
    store.put("a.parquet", {"id": range(5)})
    store.faults = [(503, "SlowDown"), "short"]
    dataset = store.dataset()
    store.faults = [(500, "InternalError"), "short", (503, "SlowDown")]
    assert ids(dataset) == list(range(5))
    assert not store.faults


@pytest.mark.parametrize(
    ("fault", "attempts"), [((500, "InternalError"), 4), ((403, "AccessDenied"), 1)]
)
def test_a_lasting_fault_ends_in_an_error_that_names_the_file(store, fault, attempts):
    store.put("a.parquet", {"id": range(5)})
    dataset = store.dataset()
    store.faults = [fault] * 100
    with pytest.raises(OSError, match="No") as error:
        read(dataset)
    assert f"row group 0 of s3://{store.bucket}/a.parquet" in notes(error)
    assert len(store.faults) == 100 - attempts


@pytest.mark.parametrize("rows", [[2, 1, 0], [1]])
def test_a_replaced_object_is_detected(store, rows):
    store.put("a.parquet", {"id": [0, 1, 2]}, compression=None)
    dataset = store.dataset()
    assert ids(dataset) == [0, 1, 2]
    store.put("a.parquet", {"id": rows}, compression=None)
    with pytest.raises(OSError, match=r"a\.parquet has changed"):
        read(dataset)
    assert ids(store.dataset()) == rows


def test_text_is_read_on_from_where_the_store_failed(store, tmp_path):
    numbers = np.random.default_rng(0).integers(2**62, size=60_000).tolist()
    content = gzip.compress("\n".join(map(str, ["id", *numbers])).encode(), 1)
    store.filesystem.pipe_file(f"{store.bucket}/a.csv.gz", content)
    store.faults = [None, (503, "SlowDown"), None, "short", None] * 3
    options = store.options | {"default_block_size": 2**16}
    url = f"s3://{store.bucket}/a.csv.gz"
    assert ids(Dataset(url, "csv", storage_options=options, cache_dir=tmp_path)) == numbers
    assert not store.faults


def test_tables_and_schemas_are_retried_too(store):
    url, options = f"s3://{store.bucket}", {"storage_options": store.options}
    store.filesystem.pipe_file(f"{store.bucket}/a.txt", b"red 1 2\n")
    Schema(["id"]).save(url, **options)
    store.faults = [None, (500, "InternalError"), "short"]
    table = EmbeddingOperator.from_file(f"{url}/a.txt", **options)
    assert apply(table, id=["red"]).to_list() == [[1, 2]]
    store.faults += [(500, "InternalError"), "short"]
    assert Schema.load(url, **options).column_names == ["id"]
    assert not store.faults


@pytest.mark.parametrize(("name", "engine"), [("a.parquet", "parquet"), ("a.csv", "csv")])
def test_a_failing_store_is_not_taken_for_a_damaged_file(store, tmp_path, name, engine):
    store.put(name, {"id": range(5)})
    store.faults = ["short"] * 100
    with pytest.raises(remote.StoreError, match=name):
        store.dataset(name, engine=engine, cache_dir=tmp_path)


def test_the_workers_of_a_data_loader_read_the_store(store):
    from torch.utils.data import DataLoader

    from merlin.loader.torch import Loader

    store.put("a.parquet", {"id": range(20)}, row_group_size=5)
    batches = DataLoader(Loader(store.dataset(), 4), None, num_workers=2, timeout=20)
    assert sorted(one for features, _ in batches for one in features["id"].tolist()) == [*range(20)]
