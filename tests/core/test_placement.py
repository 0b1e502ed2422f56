import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.memory import counting, read, shard
from unickpt.core.placement import Placement
from unickpt.frameworks.deepspeed import recorded

degrees = st.sampled_from([1, 2, 3, 4, 6])


def cut_by_hand(whole, placement, ranks):
    edges = np.cumsum(placement.blocks)[:-1] * whole.shape[placement.dim] // sum(placement.blocks)
    blocks = [np.split(block, ranks, placement.dim) for block in np.split(whole, edges, placement.dim)]
    return [np.concatenate([block[rank] for block in blocks], placement.dim) for rank in range(ranks)]


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.lists(st.integers(1, 3), min_size=1, max_size=3),
    degrees,
    degrees,
    st.data(),
)
def test_shards_of_one_degree_give_the_shards_of_another(shape, blocks, source, target, data):
    placement = Placement("split", data.draw(st.integers(0, len(shape) - 1)), tuple(blocks))
    shape[placement.dim] *= 12 * sum(blocks)
    whole = counting(shape)
    view = placement.join("w", "fp32", [shard(part) for part in cut_by_hand(whole, placement, source)])
    np.testing.assert_array_equal(read(view), whole)

    expected = cut_by_hand(whole, placement, target)
    tiling = placement.tiling([part.shape for part in expected])
    rank = data.draw(st.integers(0, target - 1))
    start = data.draw(st.integers(0, expected[rank].size - 1))
    elements = range(start, data.draw(st.integers(start, expected[rank].size)))
    np.testing.assert_array_equal(
        read(placement.cut(view, "fp32", tiling, rank), elements), expected[rank].ravel()[list(elements)]
    )


@given(st.lists(st.integers(0, 5), min_size=2, max_size=5).filter(any), st.integers(0, 1))
def test_uneven_shards_join(widths, dim):
    whole = counting((3, sum(widths)) if dim else (sum(widths), 3))
    parts = np.split(whole, np.cumsum(widths)[:-1], dim)
    np.testing.assert_array_equal(
        read(Placement("split", dim).join("w", "fp32", [shard(part) for part in parts])), whole
    )


def test_summed_weights_add_up_and_their_moments_do_not():
    summed, shards = Placement("sum"), [shard(np.float32([1, 2])), shard(np.float32([3, 6]))]
    assert read(summed.join("b", "fp32", shards)).tolist() == [4, 8]
    assert read(summed.join("b", "exp_avg", shards)).tolist() == [2, 4]
    assert read(Placement("average").join("b", "fp32", shards)).tolist() == [2, 4]
    assert read(summed.cut(summed.join("b", "fp32", shards), "fp32", summed.tiling([(2,)] * 4), 3)).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("placement", "shapes"),
    [
        (Placement("split", 2), [(2, 2)] * 2),
        (Placement("split"), [(2, 2), (2, 3)]),
        (Placement("split", 0, (1, 1)), [(3,)] * 2),
        (Placement("replicated"), [(2,), (3,)]),
    ],
)
def test_shapes_that_contradict_a_placement_are_refused(placement, shapes):
    with pytest.raises(ValueError, match="shards|dimension"):
        placement.tiling(shapes)


def test_deepspeeds_affine_maps_join_what_they_cut():
    from tools.ranks import torch  # isort: skip
    from deepspeed.checkpoint import affine as theirs

    maps = {
        "replicated": theirs.replicated_map((4, 6), 3),
        "split on dim 1": theirs.contiguous_split_map((4, 6), [3, 1, 2], 1),
        "split on dim 0 in blocks 2:1:1": theirs.sub_param_map((8, 3), (4, 2, 2), [[2, 2], [1, 1], [1, 1]], 0),
    }
    irregular = [
        theirs.sub_param_map((9, 2), (6, 3), [[3, 3], [2, 1]], 0),
        theirs.segmented_map((7, 2), [(4, False), (3, True)], 0, 2, [[2, 2]]),
        theirs.block_gather_map((2, 8), {0: [0, 1, 3], 1: [1, 2]}, 2, 1),
    ]
    for name, their_map in [*maps.items(), *(("mapped", their_map) for their_map in irregular)]:
        whole, tiling = counting(their_map.logical_shape), recorded.parse_affine_map(their_map.to_dict())
        parts = [their_map.extract(torch.from_numpy(whole), rank).numpy() for rank in range(len(tiling.tiles))]
        placement = recorded.find_simplest_placement(tiling)
        view = placement.join("w", "fp32", [shard(part) for part in parts], tiling)
        assert str(placement) == name
        np.testing.assert_array_equal(read(view), whole)
        for rank, part in enumerate(parts):
            np.testing.assert_array_equal(read(view.cut(tiling, rank)), part)
