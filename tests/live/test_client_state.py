"""Client state is rebuilt from an allow-list."""

import argparse
import array
import collections
import dataclasses
import datetime
import enum
import io
import pathlib
import random
import re

import numpy as np
import pytest

import unickpt
from tests.support import jobs
from tests.support.files import save
from tests.support.jobs import Job
from tests.support.loading import loaded, refused
from tools.ranks import torch
from unickpt.containers import torch_load
from unickpt.live.objects import ObjectBuilder, untrusted_error
from unickpt.transfer.reader import ViewReader


@dataclasses.dataclass
class Progress:
    class Phase(enum.Enum):
        WARM = 1

    seen: int
    phase: Phase


class Calls:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


def rebuilt(value, tmp_path, trust=()):
    torch.save(value, tmp_path / "state.pt")
    with ViewReader() as reader:
        root = torch_load.load(str(tmp_path / "state.pt")).root
        builder = ObjectBuilder("state.pt", frozenset(trust), reader)
        built = builder.build(root, "client state")
    if builder.untrusted:
        raise untrusted_error("state.pt", builder.untrusted)
    return built


VALUES = [
    argparse.Namespace(
        dtype=torch.bfloat16, device=torch.device("cuda", 3), size=torch.Size([2, 3]), init=torch.nn.init.normal_
    ),
    collections.OrderedDict(
        a=collections.Counter("aab"), b=collections.deque([1], 4), c=collections.defaultdict(list, k=[1])
    ),
    [
        pathlib.Path("/a/b"),
        datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
        {1, (2, 3)},
        b"x",
        range(5),
        1j,
    ],
    random.getstate(),
    [np.float32(1.5), np.arange(6).reshape(2, 3).T, np.array([{"a": 1}, None]), np.random.RandomState(1).get_state()],
    [torch.arange(6).view(2, 3).T, torch.nn.Parameter(torch.ones(2).bfloat16()), torch.empty(0), torch.get_rng_state()],
]


def quantised(kind):
    return torch.quantize_per_tensor(torch.rand(4), 0.1, 2, kind)


DATA = {
    "sparse": lambda: [
        torch.eye(3).to_sparse(),
        torch.eye(3).to_sparse_csr(),
        torch.nn.Parameter(torch.eye(2).to_sparse()),
    ],
    "quantised": lambda: [
        *map(quantised, (torch.quint8, torch.qint8, torch.qint32)),
        torch.quantize_per_channel(torch.rand(2, 2), torch.rand(2), torch.zeros(2).long(), 0, torch.qint8),
    ],
    "lazy": lambda: [
        torch.randn(2, dtype=torch.cfloat).conj(),
        torch.ones(2).expand(3, 2),
        torch.empty(2, device="meta"),
    ],
    "types": lambda: [
        torch.ones(2).to(kind) for kind in (torch.float8_e5m2, torch.uint16, torch.complex32, torch.bool)
    ],
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "storages": lambda: [torch.arange(3).untyped_storage().tolist(), torch.arange(3).storage()],
    "constants": lambda: [
        torch.sparse_coo,
        torch.quint8,
        ...,
        np.float32,
    ],
    "records": lambda: [
        np.zeros(2, "i4,U3"),
        np.zeros(2, "i4,f8")[0],
        np.rec.array([(1, 2.0)], "i4,f8"),
        np.eye(2).view(np.matrix),
    ],
    "times": lambda: [np.array(["2020-01-02"], "M8[D]"), np.timedelta64(3, "s"), np.datetime64("NaT")],
    "text": lambda: [np.str_("a"), np.array(["ab", ""]), np.array([b"a"]), np.array(["ab"], "T"), np.empty(0, "U1")],
    "masked": lambda: [np.ma.masked_less(np.arange(3), 1), np.ma.masked],
    "numbers": lambda: [np.complex64(1j), np.longdouble(2), np.bool_(True), np.arange(3, dtype=">i2"), np.dtype("f2")],
    "streams": lambda: [
        np.random.Generator(kind(1)).bit_generator.state for kind in (np.random.Philox, np.random.SFC64)
    ],
    "results": lambda: torch.arange(4).topk(2),
    "arrays": lambda: array.array("q", [1, 2]),
    "long": lambda: [[*range(-70_000, 70_000, 7), 2**35, 0.5, None, "end"], tuple(range(2000)), [True] * 2001],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", DATA)
def test_plain_data_is_rebuilt_and_written_again_as_it_was(kind, tmp_path):
    found, expected = rebuilt(DATA[kind](), tmp_path), repr(torch.load(tmp_path / "state.pt", weights_only=False))
    save(torch_load.load(str(tmp_path / "state.pt")).root, tmp_path / "again.pt")
    assert repr(found) == expected == repr(torch.load(tmp_path / "again.pt", weights_only=False))


def test_a_samplers_order_of_millions_resumes_and_converts(tmp_path):
    order = list(range(13_000_000))
    jobs.uninterrupted(Job(dp=1), tmp_path, client_state=lambda: {"order": order})
    unickpt.reshape(tmp_path, tmp_path / "new/step3", dp=1)
    load = lambda engine: unickpt.load(engine, tmp_path / "new")[1]["order"] == order  # noqa: E731
    assert jobs.resumed(Job(dp=1), load).results == [True]


def test_one_refusal_names_all_that_needs_trust_on_any_rank(tmp_path):
    from omegaconf import OmegaConf

    states = [{"settings": OmegaConf.create({"layers": [1, 2]})}, {"phase": Progress.Phase.WARM}]
    jobs.uninterrupted(Job(stage=3), tmp_path, client_state=lambda: states[torch.distributed.get_rank()])
    names = re.findall(r"--trust (\S+)", refused(Job(stage=3), tmp_path, unickpt.UnsafeCheckpointError))
    assert loaded(Job(stage=3), tmp_path, trust=names).result[1]["settings"] == states[0]["settings"]
    assert "lacks settings" in loaded(Job(stage=3), tmp_path, load_module_only=True).log


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_ordinary_values_come_back_as_torch_load_gives_them(value, tmp_path):
    assert repr(rebuilt(value, tmp_path)) == repr(torch.load(tmp_path / "state.pt", weights_only=False))


def test_generators_and_buffers_go_on_where_they_were(tmp_path):
    saved = [
        random.Random(1),
        np.random.default_rng(1),
        np.random.RandomState(1),
        torch.Generator(),
        io.BytesIO(b"abc"),
    ]
    python, modern, legacy, generator, buffer = rebuilt(saved, tmp_path)
    assert [python.random(), modern.random(), legacy.random()] == [each.random() for each in saved[:3]]
    assert torch.equal(generator.get_state(), saved[3].get_state()) and buffer.getvalue() == b"abc"


def test_trainer_and_lightning_objects_need_no_trust(tmp_path):
    from lightning.fabric.utilities.data import AttributeDict
    from transformers import TrainerState, TrainingArguments

    saved = [TrainingArguments(str(tmp_path), use_cpu=True), TrainerState(global_step=3), AttributeDict(lr=1)]
    assert rebuilt(saved, tmp_path) == saved


@pytest.mark.parametrize(
    "recipe",
    [
        (np.ndarray, ((1,), np.dtype(object), b"\x41" * 8)),
        (bytearray, (1 << 40,)),
        (list, (range(1 << 40),)),
        (torch.nn.init.normal_, (torch.zeros(1),)),
        (getattr, (argparse.Namespace, "__init__")),
        (getattr, (pathlib.PosixPath, "unlink")),
    ],
    ids=lambda recipe: recipe[0].__name__,
)
def test_known_names_cannot_be_turned_against_the_job(recipe, tmp_path):
    with pytest.raises(unickpt.UnsafeCheckpointError):
        rebuilt(Calls(*recipe), tmp_path)


def test_another_class_is_named_with_the_ways_to_trust_it(tmp_path):
    state = {"progress": Progress(5, Progress.Phase.WARM)}
    jobs.uninterrupted(Job(dp=1), tmp_path, client_state=lambda: state)
    name = f"{Progress.__module__}.Progress"
    message = refused(Job(), tmp_path, unickpt.UnsafeCheckpointError)
    ways = (f"trust=['{name}', '{name}.Phase']", f"--trust {name} --trust {name}.Phase", "globals([Progress, Phase])")
    assert all(way in message for way in ways)
    assert loaded(Job(), tmp_path, trust=[name, f"{name}.Phase"]).result[1]["progress"] == state["progress"]
    with torch.serialization.safe_globals([Progress, Progress.Phase]):
        assert loaded(Job(), tmp_path).result[1]["progress"] == state["progress"]


def test_each_zero3_rank_gets_its_own_while_dp_stays(tmp_path):
    jobs.uninterrupted(Job(stage=3), tmp_path, client_state=lambda: {"seed": torch.distributed.get_rank()})
    assert [client["seed"] for _, client in jobs.resumed_by_plugin(Job(), tmp_path).results] == [0, 1]
    assert "Per-rank client state (seed)" in loaded(Job(dp=3), tmp_path).log


def test_a_reshape_names_what_the_stages_saved_differently(tmp_path):
    job, saved = Job("gpt", dp=1, pp=2), tmp_path / "saved"
    jobs.uninterrupted(job, saved, client_state=lambda: {"seed": torch.distributed.get_rank(), "epoch": 1})
    assert "Per-rank client state (seed)" in str(unickpt.reshape(saved, tmp_path / "a/step", pp=1).notes)
    assert "Per-rank" not in str(unickpt.reshape(saved, tmp_path / "b/step", dp=2).notes)
