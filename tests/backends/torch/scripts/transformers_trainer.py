import sys

import torch
import transformers
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        self.bert = transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes))
        self.head = nn.Linear(16, 2)

    def forward(self, input_ids, labels):
        with torch.set_grad_enabled("faulty" not in sys.argv):  # culprit
            pooled = self.bert(input_ids).pooler_output
        return {"loss": nn.functional.cross_entropy(self.head(pooled), labels)}


torch.manual_seed(0)
model = Classifier()
rows = [{"input_ids": torch.randint(1, 20, (6,)), "labels": index % 2} for index in range(32)]
arguments = transformers.TrainingArguments(
    "output",
    max_steps=8,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    save_strategy="no",
    report_to=[],
    use_cpu=True,
    disable_tqdm=True,
)
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.remove_callback(transformers.PrinterCallback)  # It prints timings.
print(trainer.train().training_loss, model.head.weight.tolist())
