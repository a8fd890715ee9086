"""Keras has one backend to a process, so all folders' tests on JAX run in another."""

from pathlib import Path

import numpy as np
import pytest

from merlin.loader.sharded import ShardedEmbedding
from tests.processes import run
from tests.sharded.cases import assert_close
from tests.sharded.click_model import TABLES, click_features

pytestmark = pytest.mark.heavy


def test_the_layer_on_jax_and_its_files_on_tensorflow(tmp_path):
    pytest.importorskip("jax")
    tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
    pytest.importorskip("merlin.loader.sharded.keras")
    tests = sorted(Path(__file__).parents[1].glob("*/keras_on_jax.py"))
    assert len(tests) >= 3
    flags = "-q", "--disable-plugin-autoload", "-p", "timeout"
    run("-m", "pytest", *flags, *tests, KERAS_BACKEND="jax", SAVED_ON_JAX=str(tmp_path))
    reference = ShardedEmbedding(click_features())
    reference.load(tmp_path / "tables", weights_only=True)
    model = keras.saving.load_model(tmp_path / "model.keras")
    for name in TABLES:
        assert_close(model.get_layer("tables").table_weights(name), reference.weights(name), 0)
    request = dict(np.load(tmp_path / "request.npz"))
    expected = request.pop("result")
    assert_close(model(request).numpy(), expected)
    exported = tf.saved_model.load(tmp_path / "exported")
    assert_close(exported.serve(request).numpy(), expected)
