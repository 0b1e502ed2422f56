"""What a writer hands to the copier."""

from collections.abc import Callable
from dataclasses import dataclass, field

from unickpt.containers.output_file import OutputFile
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
    families: dict[str, Family] = field(default_factory=dict)  # they save reads, and change no byte

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())
