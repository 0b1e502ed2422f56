"""Small models with odd sizes, and every kind of state that a checkpoint has to carry."""

from tools import gpt
from tools.ranks import torch

nn = torch.nn
VOCABULARY = 53


class Counted(nn.Linear):
    """Its extra state enters the result, so losing it shows."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 + 1 / self.calls)

    def get_extra_state(self):
        return {"calls": self.calls, "history": torch.arange(self.calls)}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Mlp(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.scale = nn.Parameter(torch.rand((1,) if "no 0-dim" in job.features else ()) + 0.5)
        self.embed = nn.Embedding(VOCABULARY, 19)
        self.first = Counted(19, 41) if "extra" in job.features else nn.Linear(19, 41)
        self.norm = nn.LayerNorm(41)
        self.middle = nn.Linear(41, 41).requires_grad_("frozen" not in job.features)
        self.last = nn.Linear(41, 19)
        self.head = nn.Linear(19, VOCABULARY)
        self.head.weight = self.embed.weight
        self.register_buffer("order", torch.randperm(41))
        self.moe = None
        if job.model == "moe":
            from deepspeed.moe.layer import MoE

            expert = nn.Sequential(nn.Linear(19, 7), nn.Tanh(), nn.Linear(7, 19))
            self.moe = MoE(19, expert, num_experts=4, ep_size=job.ep, k=1, capacity_factor=4, use_rts=False)
            first = torch.distributed.get_rank() % job.ep * (4 // job.ep)
            for number, local in enumerate(self.moe.deepspeed_moe.experts.deepspeed_experts, start=first):
                local[0].bias.data += 0.1 * number
                local[2].requires_grad_("frozen" not in job.features)

    def forward(self, tokens):
        x = self.middle(self.norm(self.first(self.embed(tokens))).tanh())[..., self.order]
        x = self.last(x)
        if self.moe:
            x = x + self.moe(x)[0]
        return self.head(x) * self.scale


class StatefulBlock(gpt.Block):
    """With a frozen row-parallel layer and a buffer."""

    def __init__(self, sizes, tp):
        super().__init__(sizes, tp)
        self.out.requires_grad_(False)
        self.register_buffer("order", torch.randperm(sizes.width, generator=tp.generator))

    def forward(self, x):
        return super().forward(x)[..., self.order]


def llama():
    """Its heads and its MLP do not divide evenly by 2."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 36, "intermediate_size": 45, "num_attention_heads": 6, "num_key_value_heads": 3}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, initializer_range=0.2, **sizes))


def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = MixtralConfig(
        vocab_size=VOCABULARY, num_hidden_layers=1, num_local_experts=4, initializer_range=0.2, **sizes
    )
    return MixtralForCausalLM(config)


def build(job, seed):
    torch.manual_seed(seed)
    if job.model == "gpt":
        return gpt.build(gpt.Sizes(), job.tp, job.pp, seed, StatefulBlock if "frozen" in job.features else gpt.Block)
    return {"llama": llama, "mixtral": mixtral}.get(job.model, lambda: Mlp(job))()
