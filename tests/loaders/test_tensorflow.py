"""TensorFlow tensors, and the loader as a `tf.data.Dataset`."""

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Batch, Dataset
from merlin.loader.kernels import memory
from tests.loaders.data import ROWS, ids, rows_of, table

pytestmark = pytest.mark.heavy


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


@pytest.mark.parametrize(("start", "shared"), [(0, True), (16, True), (1, False), (4, False)])
def test_only_aligned_memory_is_shared(tf, start, shared):
    from merlin.loader.frameworks.tensorflow.tensors import TensorFlowTensors

    buffer = memory.empty((10_000,), np.float32)
    buffer[:] = 1
    tensor = TensorFlowTensors(None).converter("x", buffer)(buffer[start:])
    buffer[:] = 2
    assert float(tf.reduce_max(tensor + tensor)) == (4 if shared else 2)


def test_a_missing_device_is_an_error(tf_loader, data):
    with pytest.raises(ValueError, match=r"no device 'GPU:9'.*CPU:0"):
        tf_loader(data, 4, device="GPU:9")


@pytest.mark.parametrize("lists", ["flat", "columns", "native"])
def test_the_data_set_has_the_schemas_signature_and_the_same_rows(tf, tf_loader, lists):
    source = pa.table(
        {
            "word": ["a", "b", "c"],
            "pair": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2)),
            "tags": [["x"], ["y"], ["z", "z"]],
            "nested": [[[1.0]], [[2.0]], [[], [3.0, 4.0]]],
            "label": [True, False, True],
        }
    )
    dataset = tf_loader(Dataset(source, targets="label"), 1, lists=lists).to_tf_dataset()
    specs = {
        "word": tf.TensorSpec([None], tf.string),
        "pair": tf.TensorSpec([None, 2], tf.int8),
        "tags": tf.RaggedTensorSpec([None, None], tf.string, 1),
        "nested": tf.RaggedTensorSpec([None, None, None], tf.float64, 2),
    }
    assert dataset.element_spec == (specs, tf.TensorSpec([None], tf.bool))
    assert dataset.cardinality() == 3
    steps = [{**features, "label": label} for features, label in dataset]
    assert {name: [rows_of(step[name])[0] for step in steps] for name in steps[0]} == (
        source.to_pydict()
    )


def test_each_iteration_of_the_data_set_is_the_next_epoch(tf_loader, data):
    loader, reference = (tf_loader(data, 4, shuffle=True) for _ in range(2))
    dataset = loader.to_tf_dataset()
    assert ids(dataset) == ids(reference)
    assert ids(dataset.repeat(2).prefetch(2)) == ids(reference.epochs(2))


def test_an_abandoned_iterator_takes_nothing_from_the_next(tf_loader):
    dataset = tf_loader(table(300), 4, shuffle=True).to_tf_dataset().prefetch(50)
    abandoned = iter(dataset)
    next(abandoned)
    assert sorted(ids(dataset)) == list(range(300))


def test_a_restored_data_set_gives_the_rest_of_the_epoch(tf, tf_loader, data):
    first, second = (tf_loader(data, 4, shuffle=True) for _ in range(2))
    seen = ids([next(first), next(first)])
    too_early = second.to_tf_dataset()
    second.load_state_dict(first.state_dict())
    with pytest.raises(tf.errors.InvalidArgumentError, match="after load_state_dict"):
        list(too_early)
    dataset = second.to_tf_dataset()
    assert len(dataset) == 6
    assert sorted(seen + ids(dataset)) == sorted(ids(dataset)) == list(range(ROWS))


def test_a_data_set_without_targets_or_rows(tf_loader, path):
    assert {len(element) for element in tf_loader(path, 12).to_tf_dataset()} == {1}
    assert list(tf_loader(table(0), 4).to_tf_dataset()) == []


def test_a_width_that_follows_the_lists_is_left_open(tf_loader):
    loader = tf_loader(pa.table({"x": [[1], [2], [3, 4]]}), 1, lists="native")
    dataset = loader.map(lambda features, _: features["x"].to_tensor()).to_tf_dataset()
    assert [rows_of(each) for (each,) in dataset] == [[[1]], [[2]], [[3, 4]]]


def test_a_map_may_use_numpy_and_sees_the_loaders_layout(tf, tf_loader, data):
    def add_count(features, label):
        return {**features, "count": np.diff(features["history__offsets"].numpy())}, label

    features, _ = next(iter(tf_loader(data, 3).map(add_count).to_tf_dataset()))
    assert rows_of(features["count"]) == [0, 1, 2]
    assert isinstance(features["history"], tf.RaggedTensor)


def test_extras_are_part_of_the_elements(tf_loader, dense):
    loader = tf_loader(dense, 12, transforms=[lambda batch: Batch(batch, extras={"scale": 2.0})])
    assert [float(features["scale"]) for features, _ in loader.to_tf_dataset()] == [2, 2]
