"""Moves this rank's bytes into live tensors."""

import threading
from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple

import torch

from unickpt.core.dtypes import NUMPY, Array
from unickpt.core.geometry import split_flat_range
from unickpt.core.payload import Fragment, Payload
from unickpt.core.records import Record
from unickpt.live import device
from unickpt.transfer.pool import Pool
from unickpt.transfer.reader import ViewReader, list_spans_in_order

_JOB_ELEMENTS = 1 << 22


def get_dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def to_host_array(tensor: Any) -> Array:
    """A contiguous CPU tensor's memory, flat."""
    array: Array = tensor.detach().view(-1).view(torch.uint8).numpy().view(NUMPY[get_dtype_name(tensor)])
    return array


def has_plain_memory(tensor: Any) -> bool:
    """Whether views of it are known to share its memory. A subclass may give a dequantised copy for a view."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def is_addressable(tensor: Any) -> bool:
    return tensor.device.type == "cpu" and has_plain_memory(tensor)


class Destination(NamedTuple):
    """A live tensor, and what it is to hold. Outside the payload's fragments it gets zeros, unless they are `kept`."""

    tensor: Any
    payload: Payload
    kept: Sequence[range] = ()
    overlays: Set[int] = frozenset()  # the ids of views outside whose pieces the tensor keeps its values

    def gaps(self) -> Iterator[slice]:
        taken = [*self.kept, *(range(at, at + len(elements)) for _, elements, at in self.payload.fragments())]
        position, numel = 0, self.payload.numel
        for part in [*sorted(taken, key=lambda part: part.start), range(numel, numel)]:
            assert position <= part.start, "two parameters claim the same elements"
            if position < part.start:
                yield slice(position, part.start)
            position = part.stop


def list_records(payload: Payload) -> Iterator[Record]:
    """The records that a payload is read from. Listing them opens their files' headers."""
    return (span.record for view, elements, _ in payload.fragments() for span in view.spans(elements))


def fill(targets: list[Destination], pool: Pool) -> None:
    _fill_in_place([target for target in targets if has_plain_memory(target.tensor)], pool)
    for target in targets:
        if not has_plain_memory(target.tensor):
            _fill_by_copy(target, pool)


@torch.no_grad()  # type: ignore[untyped-decorator]
def _fill_by_copy(target: Destination, pool: Pool) -> None:
    """Fills it as `load_state_dict` does, with one `copy_` into the whole. Only that quantises a quantised weight."""
    tensor, views = target.tensor, {id(fragment.view) for fragment in target.payload.fragments()}
    if target.kept and not views:
        return
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if target.kept or views & target.overlays:
        staged.copy_(tensor)
    _fill_in_place([target._replace(tensor=staged)], pool)
    tensor.copy_(staged)


def _fill_in_place(targets: list[Destination], pool: Pool) -> None:
    jobs = []
    for target in targets:
        tensor = target.tensor
        for gap in target.gaps():
            # A strided tensor is one whole parameter, so a gap is all of it.
            (tensor.detach().view(-1)[gap] if tensor.is_contiguous() else tensor.detach()).zero_()
        jobs += [
            (
                tensor,
                Fragment(view, elements[start : start + _JOB_ELEMENTS], position + start),
                id(view) in target.overlays,
            )
            for view, elements, position in target.payload.fragments()
            for start in range(0, len(elements), _JOB_ELEMENTS)
        ]
    filled, uploaders = [], dict[tuple[int, Any], device.Uploader]()

    def work(job: tuple[Any, Fragment, bool], reader: ViewReader) -> None:
        tensor, (view, elements, position), is_overlay = job
        if is_addressable(tensor) and tensor.is_contiguous() and not is_overlay:
            device.prefault(out := to_host_array(tensor)[position : position + len(elements)])
            reader.read_into(view, elements.start, out)
            filled.append(int(out.size))
            return
        if (key := (threading.get_ident(), tensor.device)) not in uploaders:
            uploaders[key] = device.Uploader(device.open_device(tensor.device))
        filled.append(_upload(*job, reader, uploaders[key]))

    for each in {target.tensor.device for target in targets}:
        device.synchronize(each)
    try:
        pool.run(jobs, work, spans_of=lambda job: list_spans_in_order(job[1].view, job[1].elements))
    finally:
        for uploader in uploaders.values():
            uploader.finish()
    assert sum(filled) == sum(len(fragment.elements) for _, fragment, _ in jobs)


def _upload(tensor: Any, fragment: Fragment, is_overlay: bool, reader: ViewReader, uploader: device.Uploader) -> int:
    (view, elements, position), count = fragment, 0
    for box in split_flat_range(
        view.shape, elements.start, elements.stop, device.BUFFER_BYTES // tensor.element_size()
    ):
        staged = uploader.take(box.numel, tensor.dtype)
        reader.read_into(view, elements.start + count, to_host_array(staged))
        if tensor.is_contiguous():
            target = tensor.data.view(-1)[position + count : position + count + box.numel].view(box.shape)
        else:
            target = tensor.data[box.slices]
        source = staged.view(box.shape)
        parts = [piece.box.moved(box.origin).slices for piece in view.within(box)] if is_overlay else [()]
        uploader.send([(target[part], source[part]) for part in parts])
        count += box.numel
    return count
