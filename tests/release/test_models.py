"""Sharded tables that the release saved train on as they would have there."""

import importlib
import json
import pickle

import numpy as np
import pytest

from tests.release import models
from tests.release.sources import STORED

PINNED = json.loads((STORED / "models.json").read_text())


def check(name, step, model):
    for got, expected in zip(models.two_steps(step, model), PINNED[name], strict=True):
        assert got.keys() == expected.keys()
        for feature in expected:
            np.testing.assert_allclose(got[feature], expected[feature], atol=2e-4)


def test_pickled_numpy_tables():
    tables = pickle.loads((STORED / "3de99fc/tables.pickle").read_bytes())
    check("tables.pickle", models.numpy_step, tables)
    assert tables.step == 4


@pytest.mark.heavy
def test_a_pytorch_state_dict():
    torch = pytest.importorskip("torch")
    model = models.torch_model()
    model.load_state_dict(torch.load(STORED / "state_dict.pt", weights_only=True))
    check("state_dict.pt", models.torch_step, model)
    assert model["tables"].steps == 4


@pytest.mark.heavy
def test_a_whole_pytorch_model():
    torch = pytest.importorskip("torch")
    model = torch.load(STORED / "3de99fc/model.pt", weights_only=False)
    check("model.pt", models.torch_step, model)
    assert model["tables"].steps == 6


@pytest.mark.heavy
def test_a_keras_file():
    pytest.importorskip("tensorflow")
    importlib.import_module("merlin.loader.sharded.keras")
    model = importlib.import_module("keras").saving.load_model(STORED / "model.keras")
    check("model.keras", models.keras_step, model)
    assert model.get_layer("tables").step == 4
