"""What a writer hands to the copier."""

from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from dataclasses import dataclass, field

from unickpt.containers.output_file import OutputFile
from unickpt.core.anchors import find_span_anchor, list_anchors
from unickpt.core.records import Span
from unickpt.core.report import Item, Omission
from unickpt.transfer.tasks import Family

Crcs = dict[str, list[int]]  # for each file, of each of its sources


@dataclass
class Plan:
    """Every file of an output, to the byte. Paths are relative to the output folder."""

    files: dict[str, OutputFile]
    last_files: Callable[[Crcs], dict[str, bytes]] = lambda crcs: {}
    single_file: str | None = None  # the output is this file, not a folder
    companions: list[str] = field(default_factory=list)  # lie beside that file, and are replaced or removed with it
    pointers: dict[str, str] = field(default_factory=dict)  # written last, in the output's parent
    advice: list[str] = field(default_factory=list)  # how to load it
    notes: list[str] = field(default_factory=list)
    holds: Set[Item] = frozenset()  # the small items that it has as the index does; its tensors speak for themselves
    omissions: Sequence[Omission] = ()
    families: dict[str, Family] = field(default_factory=dict)  # they save reads, and change no byte

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    def list_anchors(self) -> Iterator[Hashable]:
        """Those of all the stored data that it copies."""
        for file in self.files.values():
            for _, source in file.sources:
                if isinstance(source, Span):
                    yield find_span_anchor(source)
                    continue
                for view, elements, _ in source.fragments():
                    if not elements.start:
                        yield from list_anchors(view)
