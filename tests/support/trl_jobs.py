"""Runs of TRL's real trainers."""

import datasets
import peft
import tokenizers
import trl
from transformers import PreTrainedTokenizerFast
from trl import DPOTrainer, GRPOTrainer, SFTTrainer

import unickpt
from tests.support import back_ends
from tools.ranks import launch, torch

_ROWS = [{"prompt": f"w{2 + row % 24} w{row // 24 + 2} ", "chosen": f"w{28 - row % 24} w7"} for row in range(48)]


def _make_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(31)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def train(kind, world, output, back_end="ddp", resume=None):
    """The trained weights, and the prompts that rank 0's rewards were given for."""

    def work():
        unickpt.install()
        given = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.003, "adam_epsilon": 1e-4, "optim": "adamw_torch"}
        given |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "gradient_checkpointing": False}
        given |= {"use_cpu": True, "ddp_backend": "gloo", "bf16": False, "report_to": [], "disable_tqdm": True}
        given |= back_ends.settings(back_end)
        model, more, prompts = back_ends.build("llama", 1), {"processing_class": _make_tokenizer()}, []
        if kind == "dpo":
            model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
            data = datasets.Dataset.from_list([row | {"rejected": "w8 w6"} for row in _ROWS])
            trainer = DPOTrainer(model, args=trl.DPOConfig(str(output), **given), train_dataset=data, **more)
        elif kind == "sft":
            data = datasets.Dataset.from_list([{"text": row["prompt"] + row["chosen"]} for row in _ROWS])
            trainer = SFTTrainer(model, args=trl.SFTConfig(str(output), **given), train_dataset=data, **more)
        else:

            def reward(completions, **columns):
                prompts.append(sorted(trainer.accelerator.gather_for_metrics(columns["prompts"], True)))
                return [float(at % 2) for at in range(len(completions))]

            data = datasets.Dataset.from_list([{"prompt": row["prompt"]} for row in _ROWS])
            config = trl.GRPOConfig(str(output), num_generations=2, max_completion_length=3, **given)
            trainer = GRPOTrainer(model, reward, config, train_dataset=data, **more)
        trainer.train(resume_from_checkpoint=resume and str(resume))
        return torch.cat([each.detach().flatten() for each in model.parameters()]).tolist(), prompts

    return launch(world, work, join=False)[0]
