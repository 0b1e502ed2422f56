"""Compares the model's ties with the checkpoint's."""

from collections import defaultdict

from unickpt.core.index import Index
from unickpt.core.rearranging import narrow
from unickpt.core.tensor import Tensor
from unickpt.core.view import View
from unickpt.live.matching import Matches
from unickpt.transfer.communicator import Communicator
from unickpt.transfer.samples import are_equal


def find_lost_ties(matches: Matches) -> list[str]:
    """The parameters that the job trains apart, and that the run trained as one."""
    holders: dict[str, list[str]] = defaultdict(list)
    for member, tensor in matches.tensors.items():
        if member.role == tensor.role == "trained":
            holders[tensor.name].append(member.name)
    return [" and ".join(names) for names in holders.values() if len(names) > 1]


def find_unequal_pairs(index: Index, pairs: list[tuple[str, str]], comm: Communicator) -> list[str]:
    """Those pairs of saved tensors that differ in any element. Every rank calls it, and reads its share of the rows."""

    def compare() -> list[tuple[str, str]]:
        return [pair for pair in pairs if not _are_shares_equal(index.tensors[pair[0]], index.tensors[pair[1]], comm)]

    unequal = {pair for own in comm.gather(comm.on_all_ranks(compare)) for pair in own} if pairs else set()
    return [" and ".join(pair) for pair in pairs if pair in unequal]


def _are_shares_equal(chosen: Tensor, other: Tensor, comm: Communicator) -> bool:
    """A copy that was saved without a master equals the 16-bit weight, not its master."""
    view = chosen.working if chosen.working and other.role != "trained" else chosen.weight
    return view.shape == other.weight.shape and are_equal(_take_share(view, comm), _take_share(other.weight, comm))


def _take_share(view: View, comm: Communicator) -> View:
    if not view.shape:
        return view
    start, stop = (view.shape[0] * rank // comm.size for rank in (comm.rank, comm.rank + 1))
    return narrow(view, 0, start, stop - start)
