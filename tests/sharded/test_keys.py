import numpy as np
import pytest

from merlin.loader.sharded import distribute_keys
from tests.sharded.cases import padded

MODES = ["distributed", "localized"]
KEYS = [[[1, 2], [4, -1], [3, 7]], [[5, -1], [-1, -1], [0, 6]]]


@pytest.mark.parametrize("mode", MODES)
def test_hugectr_counts(mode):
    keys = [padded([[0], [1], last], 2) for last in ([2, 6], [], [6], [2])]
    assert distribute_keys(keys, 4, mode)[2].tolist() == [4, 4, 4, 0]


@pytest.mark.parametrize(
    ("mode", "offsets", "values"),
    [
        (
            "distributed",
            [[0, 1, 2, 2, 2, 2, 4], [0, 1, 1, 3, 4, 4, 4]],
            [[2, 4, 0, 6], [1, 3, 7, 5]],
        ),
        ("localized", [[0, 2, 4, 5, 7], [0, 1, 1]], [[1, 2, 3, 7, 5, 0, 6], [4]]),
    ],
)
def test_the_modes_differ(mode, offsets, values):
    result = distribute_keys(KEYS, 2, mode)
    assert [part.tolist() for part in result[0]] == offsets
    assert [part.tolist() for part in result[1]] == values


@pytest.mark.parametrize("mode", MODES)
def test_every_key_goes_to_one_shard(shards, mode):
    keys = np.random.default_rng(0).integers(-1, 9, (5, 3, 4))
    offsets, values, nnz = distribute_keys(keys, shards, mode)
    assert sorted(np.concatenate(values)) == sorted(keys[keys >= 0])
    assert [part[-1] for part in offsets] == nnz.tolist() == list(map(len, values))


def test_large_unsigned_keys_keep_their_value():
    _, values, _ = distribute_keys(np.array([[[2**64 - 1, 2**64 - 2]]], np.uint64), 2)
    assert [part.tolist() for part in values] == [[2**64 - 2], [2**64 - 1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((KEYS, 2, "local"), "mode"), ((KEYS, 0), "shards"), ((KEYS[0], 2), "max_nnz")],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        distribute_keys(*arguments)
