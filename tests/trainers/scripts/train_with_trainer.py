"""An ordinary Trainer script, which knows nothing of unickpt: OUTPUT_DIR STAGE full|lora|qlora [CHECKPOINT]."""

import json
import os
import sys

import torch
from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

output, stage, method, *checkpoint = sys.argv[1:]
world = int(os.environ["WORLD_SIZE"])
arguments = TrainingArguments(
    output,
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=6,
    save_steps=3,
    logging_steps=1,
    per_device_train_batch_size=6 // world,
    learning_rate=2e-2,
    weight_decay=0.1,
    optim="adamw_torch",
    report_to=[],
    disable_tqdm=True,
    deepspeed={
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {"stage": int(stage), "reduce_bucket_size": 1e5, "allgather_bucket_size": 1e5},
    },
)
base = os.path.join(os.path.dirname(output), "base")
torch.manual_seed(2 if checkpoint else 1)  # so that whatever is not restored shows
if "lora" in method:
    from peft import LoraConfig, get_peft_model

    options = {}
    if method == "qlora":
        import bitsandbytes

        bitsandbytes.nn.modules.has_avx512bf16 = lambda: False  # that kernel needs wider layers
        quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        options = {"quantization_config": quantization, "device_map": {"": "cpu"}}
    model = LlamaForCausalLM.from_pretrained(base, **options)
    model = get_peft_model(model, LoraConfig(r=3, target_modules=["q_proj", "v_proj", "down_proj"]))
else:
    model = LlamaForCausalLM(LlamaConfig.from_pretrained(base))
rows = [(torch.arange(12) * (1 + start % 3) + start) % 31 for start in range(36)]
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
trainer.train(resume_from_checkpoint=checkpoint[0] if checkpoint else None)
if trainer.is_world_process_zero():
    with open(os.path.join(output, "losses.json"), "w") as file:
        json.dump([entry["loss"] for entry in trainer.state.log_history if "loss" in entry], file)
