"""Torch files of one tensor each. A model has few shapes, so hundreds of thousands of them share their headers."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from unickpt.containers.output_file import Source
from unickpt.containers.torch_save import TorchSave
from unickpt.core.payload import Payload


class _Form:
    def __init__(self, first: TorchSave) -> None:
        self.first = first
        ((self.offset, data),) = first.sources
        self.end = self.offset + data.size
        self.head, self.tail = self._joined(0)
        changed = [
            at for at, pair in enumerate(zip(self.tail, self._joined(0xFFFFFFFF)[1], strict=True)) if pair[0] != pair[1]
        ]
        self.crc_places = changed[::4]

    def _joined(self, crc: int) -> tuple[bytes, bytes]:
        pieces = self.first.frame([crc])
        head, tail = ([data for offset, data in pieces if (offset < self.offset) == side] for side in (True, False))
        return b"".join(head), b"".join(tail)


class TensorFile:
    """A planned file, with the bytes that `TorchSave` would give it."""

    __slots__ = ("_data", "_dtype", "_form")

    def __init__(self, form: _Form, data: Payload) -> None:
        self._form, self._dtype, self._data = form, data.dtype, data.whole or data

    @property
    def size(self) -> int:
        return self._form.first.size

    @property
    def sources(self) -> Sequence[tuple[int, Source]]:
        data = self._data
        return ((self._form.offset, data if isinstance(data, Payload) else Payload.of(data, self._dtype)),)

    def record_crcs(self, crcs: Sequence[int]) -> dict[str, int]:
        return self._form.first.record_crcs(crcs)

    def frame(self, crcs: Sequence[int]) -> list[tuple[int, bytes]]:
        form, tail = self._form, bytearray(self._form.tail)
        for at in form.crc_places:
            tail[at : at + 4] = crcs[0].to_bytes(4, "little")
        return [(0, form.head), (form.end, bytes(tail))]


class TensorFiles:
    """Makes them."""

    def __init__(self) -> None:
        self._forms: dict[Hashable, _Form] = {}

    def of(self, data: Payload, kind: Hashable, root: Callable[[], Any]) -> TensorFile:
        """`root` gives the contents, whose only storage is `data`. Files of one `kind` differ in nothing else."""
        if (form := self._forms.get(kind)) is None:
            form = self._forms[kind] = _Form(TorchSave(root()))
        return TensorFile(form, data)
