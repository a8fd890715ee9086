import numpy as np
import pytest
from numpy.testing import assert_allclose

from merlin.loader.ops import EmbeddingOperator
from tests.tables import kinds
from tests.tables.reference import apply, dataset

pytestmark = pytest.mark.heavy

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(9, 4)).astype(np.float32)
LISTS = [RANDOM.integers(0, 9, size).tolist() for size in RANDOM.integers(0, 6, 23)]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def train(torch, parameters, vectors_of, transforms):
    optimizer = torch.optim.SGD(parameters, 0.05)
    loader = kinds.loader_class("torch")(dataset(id=LISTS), 5, True, transforms=transforms)
    for features, _ in loader.epochs(2):
        optimizer.zero_grad()
        (vectors_of(features) - 1).square().sum().backward()
        optimizer.step()
    return torch.cat(parameters).detach().numpy()


def called(torch, module, combiner):
    def vectors_of(features):
        vectors = module(features["id__values"])
        bags = vectors.split(features["id__offsets"].diff().tolist())
        return torch.stack([bag.sum(0) / max(len(bag), 1) for bag in bags]) if combiner else vectors

    return vectors_of


def attached(features):
    return features.get("embeddings", features.get("embeddings__values"))


@pytest.mark.parametrize("combiner", [None, "mean"])
@pytest.mark.parametrize(
    "options",
    [{}, {"padding_idx": 2}, {"sparse": True}, {"max_norm": 1.0}, {"scale_grad_by_freq": True}],
    ids=str,
)
def test_a_module_trains_as_when_it_is_called(torch, combiner, options):
    theirs, ours = (kinds.torch_embedding(TABLE, **options) for _ in range(2))
    expected = train(torch, [theirs.weight], called(torch, theirs, combiner), None)
    found = train(torch, [ours.weight], attached, EmbeddingOperator(ours, combiner=combiner))
    assert_allclose(found, expected, atol=1e-5)
    assert np.abs(found - TABLE).max() > 0.1
    assert ours.weight.grad.is_sparse == ours.sparse


@pytest.mark.parametrize("combiner", [None, "mean"])
def test_parameters_in_row_shards_train_as_one_table(torch, combiner):
    whole = kinds.torch_embedding(TABLE)
    shards = [torch.nn.Parameter(torch.tensor(part)) for part in np.array_split(TABLE, 4)]
    expected = train(torch, [whole.weight], called(torch, whole, combiner), None)
    found = train(torch, shards, attached, EmbeddingOperator(shards, combiner=combiner))
    assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("combiner", [None, "sum"])
def test_absent_and_unknown_ids_touch_no_row(combiner):
    module = kinds.torch_embedding(TABLE, sparse=True)
    operator = EmbeddingOperator(
        module, id_lookup_table=range(9), unknown_value=1, combiner=combiner
    )
    apply(operator, id=[[4, None, 77]]).values.sum().backward()
    assert module.weight.grad.coalesce().indices().tolist() == [[4]]


@pytest.mark.parametrize("make", [np.asarray, kinds.torch_embedding])
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_pooling_matches_embedding_bag(torch, make, mode, weighted):
    weights = [np.linspace(-1, 2, len(ids)).tolist() for ids in LISTS]
    expected = torch.nn.functional.embedding_bag(
        torch.tensor([key for ids in LISTS for key in ids]),
        torch.tensor(TABLE),
        torch.tensor([0, *map(len, LISTS[:-1])]).cumsum(0),
        mode=mode,
        per_sample_weights=torch.tensor(np.concatenate(weights)).float() if weighted else None,
    )
    operator = EmbeddingOperator(make(TABLE), combiner=mode, weights="w" if weighted else None)
    assert_allclose(apply(operator, id=LISTS, w=weights), expected.numpy(), atol=1e-5)


def test_a_module_is_called_with_its_hooks_and_its_present_weight(torch):
    module = kinds.torch_embedding(TABLE)
    operator = EmbeddingOperator(module, combiner="sum")
    module.weight = torch.nn.Parameter(torch.ones(9, 4))
    module.register_forward_hook(lambda module, ids, vectors: vectors * 3)
    assert apply(operator, id=[[1, 1]]).to_list() == [[6] * 4]


def test_bfloat16_is_kept_under_the_torch_loader(torch):
    operator = EmbeddingOperator(kinds.torch_embedding(TABLE, "bfloat16"))
    features, _ = next(kinds.loader_class("torch")(dataset(id=[1, -1]), 2, transforms=operator))
    assert features["embeddings"].dtype == torch.bfloat16
    assert features["embeddings"].requires_grad


def test_an_embedding_bag_is_refused_with_the_remedy(torch):
    with pytest.raises(TypeError, match="combiner="):
        EmbeddingOperator(torch.nn.EmbeddingBag(3, 2))
