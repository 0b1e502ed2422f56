"""Output files that are made from the same source bytes read them once."""

import time
from pathlib import Path
from random import Random

import pytest

import unickpt
from tests.support.files import digests, flip_data_bit
from tools import gpt
from tools.benchmark.sources import synthesize
from unickpt.core.records import Record, Span
from unickpt.transfer import copying, output, read_cache
from unickpt.transfer import plan as tasks

SIZES = gpt.Sizes(vocabulary=500, width=96, heads=12, layers=2, context=8, vocabulary_multiple=4)
CASES = {
    "TP grows": ({"tp": 1, "dp": 3}, {"tp": 4, "dp": 2}),
    "TP shrinks": ({"tp": 4, "dp": 2}, {"tp": 2, "dp": 3}),
    "ZeRO-3 to ZeRO-1": ({"tp": 1, "dp": 4, "stage": 3}, {"zero_stage": 1, "dp": 3}),
}


@pytest.fixture(params=CASES)
def case(request, tmp_path):
    saved, wanted = CASES[request.param]
    synthesize(tmp_path / "saved", SIZES, **saved)
    return tmp_path / "saved", wanted


def cut_finely(patch):
    patch.setattr(tasks, "TASK_BYTES", 1 << 17)
    patch.setattr(tasks, "_PAGE_BYTES", 64)
    for module in (read_cache, copying):
        patch.setattr(module, "SHARED_BYTES", 1 << 14)


def one_task_each(files, families, part_bytes):
    return [(tasks.Task(path, 0, file.size, True),) for path, file in files.items()]


@pytest.mark.parametrize("is_fine", [False, True])
def test_batches_save_reads_and_change_no_byte(case, is_fine, tmp_path, monkeypatch):
    saved, wanted = case
    with monkeypatch.context() as patch:
        patch.setattr(output, "plan_batches", one_task_each)
        alone = unickpt.reshape(saved, tmp_path / "alone" / "tag", **wanted)
    monkeypatch.setattr(tasks, "_PAGE_BYTES", 64)  # as small beside these tensors as a page is beside real ones
    if is_fine:
        cut_finely(monkeypatch)
    batched = unickpt.reshape(saved, tmp_path / "batched" / "tag", **wanted)
    assert digests(tmp_path / "batched") == digests(tmp_path / "alone")
    assert batched.bytes_read < alone.bytes_read
    if not is_fine:
        assert batched.bytes_read <= 1.05 * sum(path.stat().st_size for path in saved.rglob("*.pt"))


def test_a_batch_of_more_files_than_may_be_open(case, tmp_path, monkeypatch):
    saved, wanted = case
    unickpt.reshape(saved, tmp_path / "many" / "tag", **wanted)
    monkeypatch.setattr("unickpt.transfer.pool._OPEN_FILES", 1)
    unickpt.reshape(saved, tmp_path / "one" / "tag", workers=1, **wanted)
    assert digests(tmp_path / "one") == digests(tmp_path / "many")


def interrupt_once_journaled(patch):
    write, has_written = copying.Copier.write, []

    def write_the_first(copier, batch, reader):
        if not has_written:
            has_written.append(True)
            return write(copier, batch, reader)
        while not any(path.stat().st_size for path in Path(copier.staging.path_of("")).parent.glob("journal.*")):
            time.sleep(0.01)
        raise KeyboardInterrupt

    patch.setattr(copying.Copier, "write", write_the_first)


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_rerun_keeps_the_finished_batches_and_their_checksums(case, is_damaged, tmp_path, monkeypatch):
    saved, wanted = case
    cut_finely(monkeypatch)
    unickpt.reshape(saved, tmp_path / "whole" / "tag", **wanted)
    shard = min(saved.rglob("*optim_states.pt"))
    if is_damaged:
        flip_data_bit(shard)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_once_journaled(patch)
        unickpt.reshape(saved, tmp_path / "rerun" / "tag", workers=1, **wanted)
    if is_damaged:
        with pytest.raises(unickpt.DamagedCheckpointError, match=shard.name):
            unickpt.reshape(saved, tmp_path / "rerun" / "tag", **wanted)
    else:
        assert unickpt.reshape(saved, tmp_path / "rerun" / "tag", **wanted).bytes_reused > 0
        assert digests(tmp_path / "rerun") == digests(tmp_path / "whole")


@pytest.mark.parametrize("capacity", [10, 1000])
def test_recent_bytes_are_the_files_and_are_read_once_while_they_fit(capacity, monkeypatch):
    monkeypatch.setattr(read_cache, "SHARED_BYTES", capacity)
    rng, kept, read = Random(0), read_cache.ReadCache(), []
    data = {Record(name, "data/0", 0, 200, None): rng.randbytes(200) for name in "ab"}

    def from_file(record, start, out):
        out[:] = data[record][start : start + len(out)]
        read.extend((record, at) for at in range(start, start + len(out)))

    for _ in range(100):
        record, start = rng.choice(list(data)), rng.randrange(170)
        out = bytearray(rng.randrange(30))
        if rng.random() < 0.5 and (lent := kept.lend([Span(record, start, len(out))], from_file)) is not None:
            out[:] = lent.tobytes()
        else:
            kept.read(record, start, memoryview(out), from_file)
        assert out == data[record][start : start + len(out)]
    assert (len(read) == len(set(read))) == (capacity > 400)
