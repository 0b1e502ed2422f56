"""Views made from views, stored or computed, against numpy."""

from math import prod

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from unickpt.core import view_ops
from unickpt.core.formulas import add_up, multiply
from unickpt.core.objects import StoredTensor
from unickpt.core.view import View
from unickpt.transfer.reader import ViewReader


def store(array):
    return View.of("w", StoredTensor.of(np.ascontiguousarray(array, np.float32)).shard)


def make_sources():
    whole, left, right = np.arange(72).reshape(6, 12), np.arange(12).reshape(6, 2), np.arange(24).reshape(2, 12)
    flat = [
        view_ops.unflatten((6, 12), start, store(whole.ravel()[start:stop]).pieces[0].copies[0])
        for start, stop in ((0, 29), (29, 72))
    ]
    return [
        (store(whole), whole),
        (View("w", (6, 12), "float32", tuple(piece for part in flat for piece in part)), whole),
        (add_up([store(whole), multiply(store(left), store(right), 2)]), whole + 2 * left @ right),
    ]


def draw_shape(data, count):
    shape = []
    while count > 1 and len(shape) < 3:
        shape.append(data.draw(st.sampled_from([size for size in range(1, count + 1) if count % size == 0])))
        count //= shape[-1]
    return (*shape, count)


@given(data=st.data())
def test_any_chain_of_operations_gives_what_numpy_gives(data):
    view, array = data.draw(st.sampled_from(make_sources()))
    for operation in data.draw(st.lists(st.sampled_from(["reshape", "permute", "narrow", "concat"]), max_size=5)):
        dim = data.draw(st.integers(0, array.ndim - 1))
        if operation == "reshape":
            shape = draw_shape(data, prod(array.shape))
            view, array = view_ops.reshape(view, shape), array.reshape(shape)
        elif operation == "permute":
            dims = data.draw(st.permutations(range(array.ndim)))
            view, array = view_ops.permute(view, dims), array.transpose(dims)
        elif operation == "narrow":
            start = data.draw(st.integers(0, array.shape[dim] - 1))
            size = data.draw(st.integers(1, array.shape[dim] - start))
            view, array = view_ops.narrow(view, dim, start, size), array.take(range(start, start + size), dim)
        else:
            view, array = view_ops.concat([view, view], dim), np.concatenate([array, array], dim)
    start = data.draw(st.integers(0, array.size - 1))
    with ViewReader() as reader:
        np.testing.assert_array_equal(reader.read(view), array)
        np.testing.assert_array_equal(reader.read(view, range(start, array.size)), array.ravel()[start:])
