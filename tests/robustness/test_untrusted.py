"""A crafted checkpoint runs nothing, stays in its folder, and is refused under a cap on memory and time."""

import json
import multiprocessing
import os
import pickle
import struct
import sys
import zipfile
from collections import OrderedDict
from functools import reduce
from itertools import pairwise
from urllib.parse import urlparse

import numpy as np
import pytest

import unickpt
from tests.support.files import digests, edit, save, save_pickle, tag_of, write_manifest
from tests.support.paths import sample
from tools.fuzz import runner
from tools.fuzz.targets import TARGETS, checkpoint_steps
from unickpt import DamagedCheckpointError, UnsafeCheckpointError
from unickpt.containers import torch_load
from unickpt.core import limits
from unickpt.core.objects import Global, Inert, Storage, StoredTensor
from unickpt.storage.local import staging

CASE = "ds0.20-zero1-bf16-dp2-richclient"
STAGE3 = "ds0.20-zero3-bf16-dp3-extrastate"
MODEL = "mp_rank_00_model_states.pt"
SHARD = "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"


@pytest.fixture
def tag(copy):
    return tag_of(copy(CASE))


def put(path, **entries):
    edit(path, lambda root: root.update(entries))


def nested(value, tmp_path):
    """In a file inside the pickle, as torch pickles a bare storage."""
    save(value, tmp_path / "inner.pt")
    return Inert(Global("torch.storage", "_load_from_bytes"), ((tmp_path / "inner.pt").read_bytes(),))


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    "name",
    ["os.mkdir", "posix.mkdir", "subprocess.run", "builtins.eval", "builtins.open", "pickle.loads", "torch.load"],
)
def test_a_dangerous_callable_is_refused_by_name(name, is_nested, tag, stopped, tmp_path):
    call = Inert(Global(*name.split(".")), (str(tmp_path / "marker"),))
    put(tag / MODEL, extra=nested(call, tmp_path) if is_nested else call)
    stopped(tag, MODEL, name, "Nothing was run", flags=["--no-strict"])


@pytest.mark.parametrize(
    "data",
    [b"c__builtin__\neval\n.", b"\x8c\x02os\x8c\x05mkdir\x93.", b"clogging\nos.mkdir\n.", b"cos\nmkdir\n0N."],
    ids=["python 2", "from the stack", "through another module", "dropped again"],
)
def test_a_dangerous_callable_however_it_is_spelt(data, tag, stopped):
    save_pickle(b"\x80\x04" + data, tag / SHARD)
    stopped(tag, SHARD, "Nothing was run")


@pytest.fixture
def importable(tmp_path, monkeypatch):
    """A class whose module leaves a marker when it is imported."""
    (tmp_path / "marking.py").write_text("open(__file__ + '.ran', 'w').close()\nclass Thing: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield Inert(Global("marking", "Thing"), new=True, state={"x": 1})
    assert "marking" not in sys.modules and not (tmp_path / "marking.py.ran").exists()


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_unknown_class_is_carried_and_named(is_nested, importable, tag, passed, tmp_path):
    put(tag / MODEL, extra=nested(importable, tmp_path) if is_nested else importable)
    carried = unickpt.open(passed(tag, "marking.Thing")).client_state["extra"]
    assert (carried.kind, carried.state) == ("marking.Thing", {"x": 1})


@pytest.mark.parametrize("name", [SHARD, f"zero_pp_rank_2_{MODEL}"])
def test_verify_names_an_unknown_class_in_any_file(name, importable, copy):
    tag = tag_of(copy(STAGE3))
    put(tag / name, extra=importable)
    assert "marking.Thing" in "".join(unickpt.verify(tag).warnings)


def test_plain_records_from_dangerous_modules_are_ordinary(tmp_path):
    save_pickle(pickle.dumps([urlparse("file:///data"), os.terminal_size((80, 24))], 4), tmp_path / "file.pt")
    kinds = [value.kind for value in torch_load.load(str(tmp_path / "file.pt")).root]
    assert kinds == ["urllib.parse.ParseResult", "os.terminal_size"]


def add_buffer(tag, name):
    def add(root):
        root["module"][name] = StoredTensor.of(np.ones(3, "float32"))
        root["buffer_names"].append(name)

    edit(tag / MODEL, add)


@pytest.mark.parametrize("name", ["../../../../escaped", "{}/escaped", "a/../../b", "..", "", "a\0b", "x" * 300])
def test_a_tensors_name_cannot_lead_out_of_the_output(name, tag, cli, tmp_path):
    add_buffer(tag, name.format(tmp_path))
    before = sorted(tmp_path.rglob("*"))
    status, _, err = cli("convert", tag, tmp_path / "a/b/output")
    cause = "has more than 255 bytes" if len(name) > 255 else "cannot be a path"
    assert status == 2 and cause in err and sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("text", ["../other/global_step3", "{}/other/global_step3"])
def test_a_pointer_cannot_lead_out_of_its_folder(text, copy, stopped, tmp_path):
    saved, _ = copy(CASE), copy(CASE, "other")
    (saved / "latest").write_text(text.format(tmp_path))
    stopped(saved, "leads out of its folder")


@pytest.mark.parametrize("name", ["../other/unickpt_state.pt", "{}/other/unickpt_state.pt"])
def test_a_manifest_cannot_lead_out_of_its_folder(name, stopped, tmp_path):
    for folder in ("output", "other"):
        unickpt.convert(sample(CASE), tmp_path / folder)
    contents = json.loads((tmp_path / "output/unickpt.json").read_text())
    contents["files"][name.format(tmp_path)] = contents["files"]["unickpt_state.pt"]
    write_manifest(tmp_path / "output", contents)
    stopped(tmp_path / "output", "leads out of its folder")


@pytest.mark.parametrize("link", ["new", "new/zero"])
def test_unfinished_work_cannot_lead_a_write_elsewhere(link, tag, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(staging.LocalStaging, "commit", interrupt)
        unickpt.convert(tag)
    path = tag.parent / ".global_step3_universal.unickpt-partial" / link
    path.rename(tmp_path / "moved")
    (tmp_path / "elsewhere").mkdir()
    path.symlink_to(tmp_path / "elsewhere")
    assert unickpt.diff(tag, unickpt.convert(tag)).same and digests(tmp_path / "elsewhere") == {}


@pytest.mark.parametrize("command", ["convert", "verify", "diff", "inspect"])
def test_control_characters_do_not_reach_the_terminal(command, tag, cli):
    name = "a\x1b[2J\r\x07\x9b\u202e\nerror: forged"
    add_buffer(tag, name)
    put(tag / MODEL, **{name: Inert(Global("m\x1b[2J", "C"))}, ds_version=name)
    others = {"diff": [sample(CASE)], "inspect": ["--tensors"]}.get(command, [])
    _, out, err = cli(command, tag, *others)
    lines = [line for line in (out + err).split("\n") if "B/s" not in line]
    assert "\\x1b[2J" in out + err
    assert all(line.isprintable() and not line.startswith("error: forged") for line in lines)


def refused_under_a_cap(action, kind, words):
    def work():
        runner.cap_resources(seconds=60)
        with pytest.raises(kind, match=words):
            action()

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    return child.exitcode == 0


def text(size):
    return b"X" + struct.pack("<I", size) + b"x" * size


def repeated_call(maker, arguments):
    return b"c" + maker + b"\nq\0(" + arguments + b"tq\1(" + b"h\0h\1R" * 100_000 + b"t"


def shared_chain(length):
    """Each tuple holds the one before, and all of them are side by side in one more."""
    return b"()q\0" + b"h\0\x85q\0" * length + b"t"


def colliding_keys():
    return b"}(" + b"".join(pickle.dumps(n * sys.hash_info.modulus, 2)[2:-1] + b"N" for n in range(200_000)) + b"u"


BOMBS = {
    "deep": (lambda: b"]" * 100_000 + b"a" * 99_999, "nesting"),
    "deep through sharing": (lambda: shared_chain(100_000), "nesting"),
    "many objects": (lambda: b"]" * (limits.PICKLE_CONTAINERS + 1), "number of its objects"),
    "long": (lambda: b"N" * (limits.PICKLE_OPERATIONS + 1), "length of its pickle"),
    "claimed length": (lambda: b"\x8e" + struct.pack("<Q", 1 << 60), "claims more bytes"),
    "copied bytes": (lambda: repeated_call(b"_codecs\nencode", text(1 << 20) + b"U\6latin1"), "expands"),
    "copied set": (
        lambda: repeated_call(
            b"builtins\nset", b"(" + b"".join(b"M%b" % struct.pack("<H", n) for n in range(60_000)) + b"t"
        ),
        "expands",
    ),
    "exponential key": (lambda: b"})" + b"2\x86" * 80 + b"Ns", "key is too large"),
    "colliding keys": (colliding_keys, "one hash"),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_pickle_past_a_limit(bomb, tag):
    make, words = BOMBS[bomb]
    save_pickle(b"\x80\x02" + make() + b".", tag / MODEL)
    assert refused_under_a_cap(lambda: unickpt.convert(tag), unickpt.UnickptError, f"{MODEL}.*{words}")


def doubling(depth, key):
    module = {"w": None}
    for _ in range(depth):
        module = {f"{key}a": module, f"{key}b": module}
    return module


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"dp_world_size": 10**12}, "dp_world_size"),
        ({"dp_world_size": 100_000, "mp_world_size": 100_000}, "number of ranks"),
        ({"module": doubling(60, "")}, "number of its tensors"),
        ({"module": doubling(18, "x" * 100_000)}, "length of a name"),
        ({"param_shapes": [OrderedDict((str(n), (1,)) for n in range(10_000))] * 10_000}, "number of its tensors"),
        ({"num_experts": [10**12, -(10**12)]}, "number of experts"),
    ],
    ids=["dp", "ranks", "tensors", "names", "parameters", "experts"],
)
def test_a_model_file_past_a_limit(entries, words, tag):
    put(tag / MODEL, **entries)
    assert refused_under_a_cap(lambda: unickpt.convert(tag), UnsafeCheckpointError, words)


def test_every_command_stops_at_a_limit(tag, stopped, monkeypatch):
    monkeypatch.setattr(limits, "PICKLE_BYTES", 100)
    stopped(tag, MODEL, "the size of its pickle", flags=["--no-strict"])


@pytest.mark.parametrize("wrap", [lambda value: [value], lambda value: OrderedDict(a=value)], ids=["list", "dict"])
def test_nesting_just_below_the_limit_is_carried(wrap, tag, passed):
    value = None
    for _ in range(limits.NESTING - 1):
        value = wrap(value)
    put(tag / MODEL, extra=value)
    assert unickpt.open(passed(tag)).client_state["extra"] == value


def test_a_cycle_that_is_deep_from_within_gives_one_of_our_errors(tag):
    """Each node has a long tail back to its parent, so from the last node one path leads through all the tails."""
    nodes = [[] for _ in range(60)]
    for parent, node in pairwise(nodes):
        parent.insert(0, node)
        node.append(reduce(lambda inner, _: [inner], range(60), parent))
    put(tag / MODEL, first=nodes[0], last=nodes[-1])
    assert unickpt.verify(tag).ok
    with pytest.raises(UnsafeCheckpointError, match="nesting"):
        unickpt.diff(tag, tag)


def test_a_parameter_cannot_claim_more_than_its_shards_hold(tag):
    def inflate(root):
        shapes = root["param_shapes"][0]
        shapes[next(iter(shapes))] = (2**30, 2**30)

    edit(tag / MODEL, inflate)
    assert refused_under_a_cap(lambda: unickpt.convert(tag, strict=False), DamagedCheckpointError, "elements")


def test_a_tensor_cannot_claim_more_than_its_record_holds(tag, stopped):
    record = StoredTensor.of(np.ones(4, "float32"))
    storage = Storage(record.record, "float32")
    put(tag / MODEL, extra=Inert(Global("torch._utils", "_rebuild_tensor_v2"), (storage, 0, (2**40,), (1,), False)))
    stopped(tag, MODEL, "claims more bytes")


def test_a_manifest_cannot_claim_more_than_a_file_holds(stopped, tmp_path):
    unickpt.convert(sample(CASE), tmp_path / "output")
    contents = json.loads((tmp_path / "output/unickpt.json").read_text())
    next(iter(contents["tensors"].values()))["shape"] = [2**30, 2**30]
    write_manifest(tmp_path / "output", contents)
    stopped(tmp_path / "output", "claims more bytes")


def test_records_cannot_share_bytes(tmp_path):
    """Or a small file could hold any number of large ones."""
    path = tmp_path / "file.pt"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("file/data.pkl", pickle.dumps(None, 2))
        archive.writestr("file/data/0", bytes(10_000))
        twin = zipfile.ZipInfo("file/data/1")
        for field in ("header_offset", "file_size", "compress_size", "CRC"):
            setattr(twin, field, getattr(archive.getinfo("file/data/0"), field))
        archive.filelist.append(twin)
    with pytest.raises(DamagedCheckpointError, match="overlap"):
        torch_load.load(str(path))


def test_a_pattern_cannot_hang_a_command(tag, monkeypatch):
    monkeypatch.setattr("unickpt.sharding.patterns._SECONDS", 0.2)
    add_buffer(tag, "a" * 60 + "!")
    put(tag / MODEL, universal_checkpoint_info={"tp_replicated_parameter_patterns": [r"(a|aa)+(a|aa)+\1$"]})
    assert refused_under_a_cap(lambda: unickpt.convert(tag), UnsafeCheckpointError, "takes more than")


@pytest.mark.parametrize("target", TARGETS)
def test_any_input_gives_a_result_or_one_of_our_errors(target, tmp_path):
    count = 20 if TARGETS[target].steps is checkpoint_steps else 100
    outcomes = runner.fuzz(target, 0, range(count), tmp_path)
    assert [outcome for outcome in outcomes if outcome.kind == "failed"] == []
    assert {outcome.kind for outcome in outcomes} == {"accepted", "refused"}


@pytest.mark.parametrize(
    ("fault", "detail"),
    [
        (lambda: [][0], "IndexError"),
        (lambda: bytes(4 * runner.MEMORY_BYTES), "MemoryError"),
        (lambda: os._exit(3), "3"),
    ],
)
def test_the_fuzzer_notices_a_fault(fault, detail, tmp_path, monkeypatch):
    monkeypatch.setitem(TARGETS, "faulty", TARGETS["rules"]._replace(steps=lambda path: [fault]))
    outcomes = runner.fuzz("faulty", 0, range(2), tmp_path)
    assert [(outcome.kind, detail in outcome.detail) for outcome in outcomes] == [("failed", True)] * 2
