"""Deals work out to the workers."""

import heapq
from collections.abc import Callable, Iterable, Sequence, Set

from unickpt.core.records import Span
from unickpt.storage.stores import get_access

_COST_OF_A_FILE = 64 << 10


def share_of(
    sizes: Sequence[int], rank: int, ranks: int, samples: Callable[[int], Iterable[Span]] = lambda item: ()
) -> list[int]:
    """Which items `rank` takes, in their order, so that all ranks get about as many bytes.

    An item whose `samples` all are on one node's own disk goes to a rank there.
    """
    if ranks == 1:
        return list(range(len(sizes)))
    loads, mine = [0] * ranks, []
    by_size = sorted(range(len(sizes)), key=lambda item: -sizes[item])
    homes = {item: home for item in by_size if (home := _home(samples, item))}
    for item, home in homes.items():
        loads[member := min(sorted(home), key=loads.__getitem__)] += sizes[item] + _COST_OF_A_FILE
        mine += [item] if member == rank else []
    heap = sorted((load, member) for member, load in enumerate(loads))
    for item in (item for item in by_size if item not in homes):
        load, member = heap[0]
        heapq.heapreplace(heap, (load + sizes[item] + _COST_OF_A_FILE, member))
        mine += [item] if member == rank else []
    return sorted(mine)


def _home(samples: Callable[[int], Iterable[Span]], item: int) -> Set[int]:
    if (gathering := get_access().gathering) is None:
        return set()
    holders = [gathering.holders(path) for span in samples(item) if gathering.covers(path := span.record.path)]
    return set.intersection(*holders) if holders else set()
