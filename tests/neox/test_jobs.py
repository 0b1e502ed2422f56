"""Runs of a checkout of GPT-NeoX, which $UNICKPT_NEOX names."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import unickpt
from tests.support import hub
from tests.support.paths import ROOT

pytestmark = pytest.mark.skipif(not os.environ.get("UNICKPT_NEOX"), reason="UNICKPT_NEOX names no checkout")
TOKENS = (torch.arange(16).view(2, 8) * 7 + 3) % 50
TIED = {"no_weight_tying": False}
LLAMA = {"num_kv_heads": 2, "activation": "swiglu", "intermediate_size": 48, "norm": "rmsnorm"}


@pytest.fixture(scope="module")
def neox():
    command = [sys.executable, "-m", "tests.neox.server", os.environ["UNICKPT_NEOX"]]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def run(layout, steps, with_plugin=False, **settings):
            job = {"layout": layout, "settings": settings, "steps": steps, "with_plugin": with_plugin}
            print(json.dumps(job, default=str), file=server.stdin, flush=True)
            answer = json.loads(next(line for line in server.stdout if line.startswith("answer:"))[7:])
            assert isinstance(answer, dict), answer
            return answer

        yield run


@pytest.mark.parametrize("with_plugin", [False, True])
@pytest.mark.parametrize(
    ("before", "after", "settings"),
    [
        ((2, 1, 1), (1, 2, 2), {}),
        ((1, 2, 1), (2, 1, 2), TIED),
        ((1, 1, 2), (1, 4, 1), TIED),
        ((1, 1, 1), (2, 2, 1), LLAMA),
    ],
)
def test_a_run_resumes_on_another_layout(neox, tmp_path, before, after, settings, with_plugin):
    expected = neox(before, 6, save=tmp_path / "old", **settings)["losses"][3:]
    if not with_plugin:
        unickpt.reshape(tmp_path / "old", tmp_path / "new/global_step3", tp=after[0], pp=after[1], dp=after[2])
    found = neox(after, 3, with_plugin, load=tmp_path / ("old" if with_plugin else "new"), **settings)["losses"]
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("settings", [{}, TIED])
@pytest.mark.parametrize("layouts", [[(2, 0, 1), (1, 2, 1)], [(1, 2, 1), (1, 0, 2)]])
def test_the_plugin_goes_between_jobs_with_and_without_a_pipeline(neox, tmp_path, layouts, settings):
    expected = neox(layouts[0], 6, save=tmp_path, **settings)["losses"][3:]
    np.testing.assert_allclose(
        neox(layouts[1], 3, True, load=tmp_path, **settings)["losses"], expected, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("with_plugin", [False, True])
def test_the_biases_of_parallel_residuals_add_up(neox, tmp_path, with_plugin):
    settings = {"gpt_j_residual": True, "make_vocab_size_divisible_by": 13}
    expected = neox((4, 1, 1), 4, save=tmp_path / "old", **settings)["losses"][3:]
    if not with_plugin:
        unickpt.reshape(tmp_path / "old", tmp_path / "new/global_step3", tp=1)
    found = neox((1, 1, 1), 1, with_plugin, load=tmp_path / ("old" if with_plugin else "new"), **settings)["losses"]
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("layout", "settings"),
    [((2, 1, 1), {"gpt_j_residual": True}), ((2, 0, 1), TIED | {"bias_gelu_fusion": True, "rotary_emb_base": 50})],
)
def test_an_export_has_the_live_logits(neox, tmp_path, layout, settings):
    expected = neox(layout, 3, save=tmp_path / "run", **settings)["logits"]
    unickpt.convert(tmp_path / "run", tmp_path / "hf", to="hf")
    np.testing.assert_allclose(hub.logits(hub.load(tmp_path / "hf"), TOKENS), expected, atol=5e-6, rtol=0)


def test_a_norm_over_a_ranks_heads_keeps_its_tp(neox, tmp_path):
    neox((2, 1, 1), 3, save=tmp_path / "old", use_qk_layernorm=True)
    with pytest.raises(unickpt.UnsupportedCheckpointError, match="Keep model_parallel_size at 2"):
        unickpt.reshape(tmp_path / "old", tmp_path / "new/global_step3", tp=1)
