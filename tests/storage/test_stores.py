"""The real clients for HTTP, GCS and the Hugging Face Hub, against servers on this machine."""

import multiprocessing
import pickle
import socket
import traceback
from functools import partial

import numpy as np
import pytest

from merlin.loader import Dataset, LoaderBase, Schema, Workflow
from merlin.loader.cli import main
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.errors import PerformanceWarning
from merlin.loader.ops import EmbeddingOperator, JoinExternal
from merlin.loader.sharded import ShardedEmbedding
from merlin.loader.storage import remote
from tests.dataset.reading import ids, read, write
from tests.sharded.cases import one_feature
from tests.storage.servers import Server

pytestmark = pytest.mark.heavy
ROWS = 40_000
STORES = ["web", "gcs", "hub"]


def only_loopback(resolve, host, *arguments, **options):
    """A client that ignores our endpoint must fail here, and not reach the real service."""
    assert host in ("127.0.0.1", b"127.0.0.1")
    return resolve(host, *arguments, **options)


@pytest.fixture
def server(monkeypatch, tmp_path):
    from huggingface_hub import constants

    server = Server()
    monkeypatch.setattr(remote, "RETRY_DELAYS", (0.01,) * 6)
    monkeypatch.setattr(socket, "getaddrinfo", partial(only_loopback, socket.getaddrinfo))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    places = {
        "web": (f"{server.url}/web", None),
        "gcs": ("gs://bucket", {"token": "anon", "endpoint_url": server.url, "project": "test"}),
        "hub": ("hf://datasets/shop/clicks", {"token": False, "endpoint": server.url}),
    }

    def dataset(store, name="a.parquet", **options):
        root, access = places[store]
        options = {"storage_options": access, "cache_dir": tmp_path} | options
        return Dataset(f"{root}/{name}", **options)

    server.dataset = dataset
    server.put("a.parquet", columns(), row_group_size=ROWS // 8, use_dictionary=False)
    yield server
    server.shutdown()
    server.server_close()


def columns(first=0):
    noise = np.random.default_rng(0).random((5, ROWS))
    return {"id": np.arange(first, first + ROWS), **dict(zip("abcde", noise, strict=True))}


def epoch(dataset):
    batches = LoaderBase(dataset, 4096, shuffle=True)
    return sorted(np.concatenate([features["id"].values for features, _ in batches]).tolist())


def in_children(count, function):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    children = [context.Process(target=lambda: results.put(function())) for _ in range(count)]
    for child in children:
        child.start()
    try:
        return [results.get(timeout=20) for _ in children]
    finally:
        for child in children:
            child.kill()
            child.join()


@pytest.mark.parametrize("store", STORES)
def test_an_epoch_fetches_only_its_columns_and_lists_nothing(server, store):
    dataset = server.dataset(store, columns="id")
    assert epoch(dataset) == list(range(ROWS))
    server.reset()
    assert epoch(dataset) == list(range(ROWS))
    assert server.listings == 0
    assert 0 < server.sent < 1.1 * 8 * ROWS


@pytest.mark.parametrize("store", STORES)
def test_a_data_set_survives_a_fork(server, store):
    dataset = server.dataset(store)
    assert in_children(2, lambda: epoch(dataset)) == [epoch(dataset)] * 2


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("cache", [None, "disk"])
def test_a_file_replaced_by_one_of_its_size_is_detected(server, store, cache):
    server.put("a.parquet", {"id": [1, 2, 3]})
    dataset, size = server.dataset(store, cache=cache), len(server.files["a.parquet"])
    assert ids(dataset) == [1, 2, 3]
    server.put("a.parquet", {"id": [3, 2, 1]})
    assert len(server.files["a.parquet"]) == size
    with pytest.raises(OSError, match=r"a\.parquet has changed"):
        ids(dataset)
    assert ids(server.dataset(store, cache=cache)) == [3, 2, 1]


@pytest.mark.parametrize("store", STORES)
def test_a_refusal_is_not_retried(server, store):
    dataset = server.dataset(store, columns="id")
    reader = contents_of(dataset).reader(dataset.schema)
    server.faults = [403] * 100
    with pytest.raises(PermissionError, match="refused"):
        reader.read(0)
    assert len(server.faults) >= 96  # The read, and the look at whether the file has changed.


@pytest.mark.parametrize("good", range(4))
def test_a_spell_of_errors_over_http_is_outlived(server, good):
    server.faults = [503] * 4
    dataset = server.dataset("web", columns="id")
    reader = contents_of(dataset).reader(dataset.schema)
    for group in range(good):
        reader.read(group)
    server.faults = [503] * 6
    assert epoch(dataset) == list(range(ROWS))
    server.faults = [503] * 4
    contents_of(dataset).source.files()[0].file.check_unchanged()
    assert not server.faults


@pytest.mark.parametrize(
    ("name", "fault", "kind"),
    [
        ("a.parquet", 403, PermissionError),
        ("a.parquet", 503, OSError),
        ("absent.parquet", None, FileNotFoundError),
        ("cut.parquet", None, ValueError),
        ("blob", None, ValueError),
        ("ragged.csv", None, ValueError),
    ],
)
def test_no_message_shows_a_signature(server, name, fault, kind):
    for damaged in "cut.parquet", "blob":
        server.put(damaged, b"\0" * 50)
    server.put("ragged.csv", b"a,b\n1,2\n1,2\n1,2,3\n")
    signed = f"{name}?Credential=a/b=c/d&Signature=" + "SECRET".lower()
    attempts = [lambda: server.dataset("web", signed)]
    attempts.append(lambda: EmbeddingOperator.from_file(f"{server.url}/web/{signed}"))
    for attempt in attempts:
        server.faults = [fault] * 100 if fault else []
        with pytest.raises(kind) as error:
            attempt()
        shown = "".join(traceback.format_exception(error.value))
        assert name in shown
        assert "secret" not in shown


def test_signed_urls_are_read_and_stay_out_of_later_errors(server):
    server.put("b.csv", b"id\n5\n")
    assert ids(server.dataset("web", "b.csv?Signature=secret")) == [5]
    urls = [f"{server.url}/web/a.parquet?Credential=a/b={n}/c&Signature=secret" for n in (1, 2)]
    dataset = Dataset(urls)
    assert (dataset.num_rows, dataset.schema.column_names) == (2 * ROWS, list(columns()))
    server.faults = [403] * 100
    with pytest.raises(PermissionError) as error:
        read(dataset)
    assert "Signature=secret" not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize("name", ["a.parquet", "b.csv"])
def test_a_server_that_ignores_ranges_sends_the_file_once(server, name):
    server.put("b.csv", "\n".join(map(str, ["id", *range(ROWS)])).encode())
    server.has_ranges = False
    dataset = server.dataset("web", name)
    assert epoch(dataset) == epoch(dataset) == list(range(ROWS))
    assert server.sent == len(server.files[name])


@pytest.mark.parametrize("store", STORES)
def test_with_a_disk_cache_later_epochs_and_other_ranks_fetch_nothing(server, store):
    dataset = server.dataset(store, cache="disk")
    assert in_children(2, lambda: epoch(dataset)) == [list(range(ROWS))] * 2
    server.reset()
    for other in dataset, pickle.loads(pickle.dumps(dataset)), server.dataset(store, cache="disk"):
        assert epoch(other) == list(range(ROWS))
    assert server.sent == 0


def test_the_disk_cache_is_bounded_and_outlives_damage(server, tmp_path):
    dataset = server.dataset("web", cache="disk", cache_size="1MB")
    assert in_children(2, lambda: epoch(dataset)) == [list(range(ROWS))] * 2
    kept = list((tmp_path / "ranges").glob("[!.]*"))
    assert 400_000 < sum(path.stat().st_size for path in kept) <= 1_000_000
    for path in [*kept, tmp_path / ".bytes"]:
        path.write_bytes(b"?")
    assert epoch(dataset) == list(range(ROWS))


def test_a_cache_that_cannot_be_kept_is_a_warning(server, tmp_path):
    (tmp_path / "ranges").touch()
    with pytest.warns(PerformanceWarning, match="Cannot write to the cache"):
        assert epoch(server.dataset("web", cache="disk")) == list(range(ROWS))
    server.has_versions = False
    with pytest.warns(PerformanceWarning, match="no version"):
        server.dataset("web", cache="disk")


def test_joined_data_sets_keep_their_own_disk_caches(server):
    server.put("b.parquet", columns(ROWS))
    parts = [server.dataset("web", name, cache="disk") for name in ("a.parquet", "b.parquet")]
    dataset = Dataset(parts, filters=[("id", ">=", 10)])
    assert epoch(dataset) == list(range(10, 2 * ROWS))
    server.reset()
    assert (epoch(dataset), server.sent) == (list(range(10, 2 * ROWS)), 0)
    with pytest.raises(ValueError, match="to each of the data sets"):
        Dataset(parts, cache="disk")


def test_converted_text_is_not_named_after_a_signature(server, tmp_path):
    server.put("a.csv", b"id,item\n1,2\n")
    assert ids(server.dataset("web", "a.csv?signature=secret")) == [1]
    assert [path.name for path in tmp_path.rglob("*.parquet")] == ["00000-a.csv.parquet"]


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_time_alone_is_no_version(server, has_ranges):
    server.has_versions, server.has_ranges = False, has_ranges
    for value in 1, 2:
        server.put("a.csv", f"id,item\n{value},2\n".encode())
        assert ids(server.dataset("web", "a.csv")) == [value]


@pytest.mark.parametrize(("key", "copies"), [("X-Amz-Signature", 1), ("token", 2)])
def test_each_signature_does_not_add_a_copy(server, tmp_path, key, copies):
    server.put("a.csv", b"id,item\n1,2\n")
    for number in range(4):
        assert ids(server.dataset("web", f"a.csv?{key}={number}")) == [1]
    assert len(list(tmp_path.rglob("*.parquet"))) == copies


USES = {
    "Dataset": Dataset,
    "schema=": lambda url: Dataset({"id": [1]}, schema=url),
    "Schema.load": Schema.load,
    "table": EmbeddingOperator,
    "mapped table": partial(EmbeddingOperator, mmap=True),
    "from_file": EmbeddingOperator.from_file,
    "ids": lambda url: EmbeddingOperator(np.ones((1, 1)), id_lookup_table=url),
    "to_parquet": lambda url: Dataset({"id": [1]}).to_parquet(url),
    "Workflow.load": Workflow.load,
    "export": lambda url: ShardedEmbedding(one_feature()).export("table", url),
}
HIDDEN = "hunter2"


def signed(server, name):
    return f"{server.url.replace('://', f'://bob:{HIDDEN}@')}/web/{name}?token={HIDDEN}"


@pytest.mark.parametrize("use", USES)
def test_no_error_shows_a_password_or_a_query(server, use):
    for name in "broken.parquet", "broken.npy", "broken.json":
        server.put(name, b"PAR1{\0")
    server.put("other.bin", bytes(range(256)))
    names = ["missing.parquet", "missing.npy", *(server.files.keys() - {"a.parquet"})]
    for url in [*(signed(server, name) for name in names), f"memory://bob:{HIDDEN}@bucket/a.npy"]:
        with pytest.raises((OSError, ValueError)) as error:
            USES[use](url)
        assert HIDDEN not in "".join(traceback.format_exception(error.value))


def test_no_repr_file_or_command_shows_a_password_or_a_query(server, tmp_path, capsys, recwarn):
    server.put("a.csv", b"id,item\n1,2\n")
    server.has_versions = False
    assert ids(Dataset(signed(server, "a.csv"), cache_dir=tmp_path)) == [1]
    Dataset(url := signed(server, "a.parquet"), cache="disk", cache_dir=tmp_path)
    for table in url, [url]:
        graph = ["id"] >> JoinExternal(table, "id", columns_ext="a")
        print(graph, workflow := Workflow(graph).fit({"id": [1]}))
    workflow.save(tmp_path / "saved")
    assert main(["inspect", signed(server, "missing.parquet")]) == 1
    stored = [repr(path.read_bytes()) for path in tmp_path.rglob("*") if path.is_file()]
    shown = "".join([*capsys.readouterr(), *stored, *(str(each.message) for each in recwarn)])
    assert f"{server.url}/web/a.parquet" in shown
    assert HIDDEN not in shown


def test_a_list_may_mix_local_and_remote_files(server, tmp_path):
    server.put("a.csv", b"id,item\n1,2\n")
    (tmp_path / "b.csv").write_text("id,item\n3,4\n")
    assert ids(Dataset([tmp_path / "b.csv", f"{server.url}/web/a.csv"], cache_dir=tmp_path)) == [
        3,
        1,
    ]
    paths = [write(tmp_path / "b.parquet", columns(ROWS)), f"{server.url}/web/a.parquet"]
    dataset = Dataset(paths, cache="disk", cache_dir=tmp_path)
    epoch(dataset)
    server.reset()
    assert (epoch(dataset), server.sent) == (list(range(2 * ROWS)), 0)
