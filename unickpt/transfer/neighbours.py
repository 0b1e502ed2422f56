"""Groups jobs that read neighbouring bytes, so that a far store gets one request for many tensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

from unickpt.core.records import Span

Job = TypeVar("Job")

_GROUP_BYTES = 32 << 20
_MOST_FILES = 12  # that a thread reads in turn, each through an open answer
_MOST_SPANS = 256


@dataclass
class Neighbours(Generic[Job]):
    """Jobs that one thread does in this order. Without `spans`, each says itself what it reads."""

    jobs: list[Job]
    spans: list[Span] = field(default_factory=list)
    size: int = 0


def _start(span: Span) -> tuple[str, int]:
    return span.record.path, span.record.offset + span.start


def group_neighbours(jobs: Sequence[Job], spans_of: Callable[[Job], Iterable[Span]]) -> list[Neighbours[Job]]:
    """The largest come first, since each takes long on its one connection."""
    groups: list[Neighbours[Job]] = []
    known = []
    for job in jobs:
        spans = list(islice(spans_of(job), _MOST_SPANS))
        if 0 < len(spans) < _MOST_SPANS and len({span.record for span in spans}) <= _MOST_FILES:
            known.append(Neighbours([job], spans, sum(span.size for span in spans)))
        else:
            groups.append(Neighbours([job], size=_GROUP_BYTES))
    ends: dict[tuple[str, int], Neighbours[Job]] = {}
    for own in sorted(known, key=lambda own: _start(own.spans[0])):
        group = ends.pop(_start(own.spans[0]), None)
        if group is None or group.size + own.size > _GROUP_BYTES:
            groups.append(group := Neighbours([]))
        group.jobs += own.jobs
        group.spans += own.spans
        group.size += own.size
        ends |= {_start(span._replace(start=span.start + span.size)): group for span in own.spans}
    return sorted(groups, key=lambda group: -group.size)
