import itertools
import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checkpoints.formats.checkpoint_samples import stored
from weightship.tensors.lazy import TILE_ELEMENTS, bytes_of, tile_bounds
from weightship.tensors.views import Joined, Mosaic, cast, span, transposed, window

quick = settings(derandomize=True, deadline=None, max_examples=150)
shapes = st.lists(st.integers(1, 5), min_size=1, max_size=4).map(tuple)


def counting(*shape):
    return torch.arange(float(math.prod(shape))).reshape(shape)


def check(lazy, expected, data):
    assert torch.equal(lazy.load(), expected)
    read = lazy.reader()
    for _ in range(3):
        start = data.draw(st.integers(0, expected.numel() - 1))
        stop = data.draw(st.integers(start + 1, expected.numel()))
        # As bytes, which is how a release takes them.
        assert bytes(bytes_of(read(start, stop))) == expected.numpy().ravel()[start:stop].tobytes()


@quick
@given(shapes, st.integers(0, 5), st.data())
def test_a_window_is_as_strided(shape, offset, data):
    strides = tuple(data.draw(st.integers(0, 12)) for _ in shape)
    source = counting(offset + span(shape, strides) + data.draw(st.integers(0, 2)))
    lazy = window(stored(source), shape, offset, strides)
    check(lazy, source.as_strided(shape, strides, offset), data)


@quick
@given(st.integers(1, 6), st.integers(1, 6), st.data())
def test_views_of_views_compose(rows, columns, data):
    source = counting(rows, columns) / 3
    lazy = transposed(cast(transposed(stored(source)), "float16"))
    check(lazy, source.half(), data)


@quick
@given(shapes, st.data())
def test_joined_parts_are_a_concatenation(shape, data):
    whole = counting(*shape)
    cuts = sorted(data.draw(st.lists(st.integers(0, whole.numel()), max_size=4)))
    parts = tuple(map(stored, whole.flatten().tensor_split(cuts)))
    check(Joined(shape, "float32", parts), whole, data)


@quick
@given(shapes, st.data())
def test_a_mosaic_lays_later_boxes_over_earlier_ones(shape, data):
    whole = counting(*shape)
    cuts = [(0, data.draw(st.integers(0, size)), size) for size in shape]
    grid = itertools.product(*(itertools.starmap(slice, itertools.pairwise(c)) for c in cuts))
    places = list(grid)
    boxes = [stored(whole[place]) for place in places]
    patch = data.draw(st.sampled_from(places))
    whole[patch] *= -1
    corners = tuple(tuple(cut.start for cut in place) for place in (*places, patch))
    check(Mosaic(shape, "float32", (*boxes, stored(whole[patch])), corners), whole, data)


@quick
@given(st.lists(st.sampled_from([1, 3, 700, 28_672, TILE_ELEMENTS + 1]), max_size=2).map(tuple))
def test_tiles_follow_each_other_and_stay_small(shape):
    end = 0
    for start, stop in itertools.islice(tile_bounds(shape), 50):
        assert start == end
        assert 0 < stop - start <= 2 * TILE_ELEMENTS
        end = stop
    assert end == math.prod(shape) or end > 25 * TILE_ELEMENTS
