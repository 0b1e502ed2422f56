import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.memory import counting
from unickpt.core.geometry import Box, split_flat_range

shapes = st.lists(st.integers(1, 6), max_size=4).map(tuple)


@st.composite
def boxes(draw, shape):
    origin = tuple(draw(st.integers(0, size)) for size in shape)
    return Box(origin, tuple(draw(st.integers(0, size - start)) for size, start in zip(shape, origin, strict=True)))


@given(shapes, st.integers(1, 50), st.data())
def test_flat_boxes_give_a_flat_range_in_order(shape, most, data):
    array = counting(shape)
    start = data.draw(st.integers(0, array.size))
    stop = data.draw(st.integers(start, array.size))
    found = list(split_flat_range(shape, start, stop, most))
    assert all(0 < box.numel <= most for box in found)
    assert [value for box in found for value in np.ravel(array[box.slices])] == list(array.ravel()[start:stop])


@given(shapes, st.data())
def test_overlap_holds_the_elements_of_both(shape, data):
    array, one, other = counting(shape), data.draw(boxes(shape)), data.draw(boxes(shape))
    both = one.overlap(other)
    expected = set(np.ravel(array[one.slices])) & set(np.ravel(array[other.slices]))
    assert (set(np.ravel(array[both.slices])) if both else set()) == expected
