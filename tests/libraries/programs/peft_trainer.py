"""LoRA adapters on a frozen language model, trained by transformers' Trainer with checkpointing."""

# kind: stop_gradient
# names: *layers.0.self_attn.q_proj.lora_A.default.weight *layers.1.self_attn.v_proj.lora_B.default.weight
import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainingArguments, set_seed


def damp(module, inputs, outputs):
    attended, weights = outputs
    if "cut" in sys.argv:
        attended = attended.detach()  # culprit
    return attended * 0.9, weights


set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
base = LlamaForCausalLM(LlamaConfig(vocab_size=50, use_cache=False, **sizes))
model = get_peft_model(base, LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"))
base.model.layers[0].self_attn.register_forward_hook(damp)
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50, (32, 8))]
arguments = TrainingArguments(
    "output",
    max_steps=8,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    activation_checkpointing=True,
    learning_rate=1e-2,
    warmup_steps=2,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    use_cpu=True,
)
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.remove_callback(PrinterCallback)  # It prints times.
print(trainer.train().training_loss)
print([parameter.sum().item() for parameter in model.parameters() if parameter.requires_grad])
