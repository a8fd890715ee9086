import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from merlin.loader.kernels.mixing import mix_places
from merlin.loader.plan import Line, Piece, after_mixing, split_windows

sizes = st.lists(st.integers(1, 40), min_size=1, max_size=12)


def pieces_of(sizes):
    return [Piece(group, group, group + size) for group, size in enumerate(sizes)]


def rows_of(pieces):
    return [(group, row) for group, start, stop in pieces for row in range(start, stop)]


@given(sizes, st.data())
def test_a_cut_is_a_slice_of_the_rows(sizes, data):
    pieces = pieces_of(sizes)
    start, stop = (data.draw(st.integers(0, sum(sizes))) for _ in range(2))
    cut = Line(pieces).cut(start, stop)
    assert rows_of(cut) == rows_of(pieces)[start:stop]
    assert all(piece.rows for piece in cut)


@given(sizes, st.integers(1, 150), st.integers(1, 4))
def test_windows_keep_the_pieces_and_have_enough_of_them(sizes, window_rows, least):
    pieces = pieces_of(sizes)
    windows = list(split_windows(pieces, window_rows, least))
    assert [piece for window in windows for piece in window] == pieces
    for window in windows:
        assert len(window) >= min(least, len(pieces))
        assert len(rows_of(window)) <= window_rows + (2 * least - 1) * max(sizes)


def test_the_last_window_is_as_large_as_the_others():
    windows = split_windows(pieces_of([10] * 21), 100, 1)
    assert [len(window) for window in windows] == [7, 7, 7]


@settings(max_examples=100)
@given(sizes, st.integers(0, 500), st.sampled_from([1, 2, 7, 32, 256, 300]), st.data())
def test_what_the_kernel_has_not_placed_at_a_step_is_what_the_plan_leaves(
    sizes, first_row, batch, data
):
    window, total = pieces_of(sizes), sum(sizes)
    last_batch = data.draw(st.integers(0, first_row + total + 5))
    places = mix_places(sizes, first_row, batch, last_batch, 256)
    assert sorted(places) == list(range(total))
    rows = np.array(rows_of(window))
    for used in range(total + 1):
        if (first_row + used) % batch == 0 or first_row + used == last_batch or used == total:
            left = rows_of(after_mixing(window, used))
            assert left == list(map(tuple, rows[places >= used].tolist()))


def test_every_block_of_a_large_batch_draws_on_each_piece_in_proportion():
    sizes = [4096, 2048, 1024, 1024]
    source = np.empty(sum(sizes), int)
    source[mix_places(sizes, 0, 2048, 6144, 256)] = np.repeat(np.arange(4), sizes)
    for block in source.reshape(-1, 256):
        assert np.bincount(block).tolist() == [128, 64, 32, 32]
