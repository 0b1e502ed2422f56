"""The arithmetic against partitions that are built the long way, by padding and cutting real arrays."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.memory import read
from unickpt.core.flat import Flat
from unickpt.core.records import Record, Span
from unickpt.core.view import Shard, View

sizes = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 3)), min_size=1, max_size=8)


def padded(array, multiple):
    return np.pad(array, (0, -len(array) % multiple))


@given(sizes, st.integers(1, 14), st.booleans())
def test_every_element_is_found_and_has_one_owner(sizes, ranks, is_stage3):
    numels, paddings = zip(*sizes, strict=True)
    parameters = [np.arange(numel, dtype="f4") + 100 * number + 1 for number, numel in enumerate(numels)]
    if is_stage3:
        flat = Flat.stage3(numels, ranks)
        table = np.concatenate([np.stack(np.split(padded(values, ranks), ranks)) for values in parameters], axis=1)
    else:
        flat = Flat.stage2(numels, ranks, paddings)
        joined = np.concatenate([np.pad(values, (0, gap)) for values, gap in zip(parameters, paddings, strict=True)])
        table = np.stack(np.split(padded(joined, 2 * ranks), ranks))
    assert table.shape == (ranks, flat.width)

    spans = [Span(Record.of(row.tobytes()), 0, row.nbytes) for row in table]
    for number, values in enumerate(parameters):
        assert list(read(View.of("", Shard.dense(flat.stream(number, spans, 4), "float32", values.shape)))) == list(
            values
        )

    for rank, row in enumerate(table):
        rebuilt = np.zeros_like(row)
        for number in flat.parameters_of(rank):
            elements, position = flat.fragment(number, rank)
            rebuilt[position : position + len(elements)] = parameters[number][list(elements)]
        assert list(rebuilt) == list(row)
        assert not row[flat.unpadded_width(rank) :].any()
