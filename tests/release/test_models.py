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
def test_pytorch_optimizers_that_have_no_anchor():
    """The release gave these rows after `optimizer.step(); tables.step()` from either file."""
    torch = pytest.importorskip("torch")
    from merlin.loader.sharded import Adam, FeatureConfig, TableConfig
    from merlin.loader.sharded.torch import ShardedEmbedding

    feature = FeatureConfig("f", TableConfig("t", 4, 2), 2, keep="first", count_padding=True)
    tables = ShardedEmbedding([feature], Adam(0.1))
    new = torch.nn.ModuleDict({"t": tables, "h": torch.nn.Linear(2, 1)})
    parts = new, torch.optim.AdamW(new.parameters())
    states = torch.load(STORED / "3de99fc/model-and-optimizer-states.pt", weights_only=True)
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    pickled = torch.load(STORED / "3de99fc/model-and-optimizer.pt", weights_only=False)
    for model, optimizer in (parts, pickled):
        for ids in ([1, 2], [-1, 1, 2]):
            optimizer.zero_grad()
            model["h"](model["t"]({"f": [ids]})["f"]).square().sum().backward()
            optimizer.step()
            model["t"].step()
        rows = [[-0.4727, -0.8729], [-1.3125, 0.097]]
        np.testing.assert_allclose(model["t"].weights("t")[1:3], rows, atol=2e-4)
        np.testing.assert_allclose(model["h"].weight.detach(), [[-0.2881, 0.0917]], atol=2e-4)


@pytest.mark.heavy
def test_a_keras_file():
    pytest.importorskip("tensorflow")
    importlib.import_module("merlin.loader.sharded.keras")
    model = importlib.import_module("keras").saving.load_model(STORED / "model.keras")
    check("model.keras", models.keras_step, model)
    assert model.get_layer("tables").step == 4
    [item] = [
        each
        for each in model.get_layer("tables").get_config()["features"]["features"]
        if each["name"] == "item"
    ]
    assert (item["keep"], item["count_padding"]) == ("first", True)
