"""Fine-tunes every weight of the pretrained model that is named, for 100 steps on made-up data."""

import random
import sys

import torch
import transformers

STEPS, BATCH = 100, 2
THINGS = ["soup", "train", "garden", "lecture", "old bridge", "second chapter", "hotel by the lake"]
OPINIONS = [["dull", "awful", "far too slow"], ["lovely", "excellent", "better than I had hoped"]]


def reviews():
    labels = random.choices([0, 1], k=BATCH)
    return [f"The {random.choice(THINGS)} was {random.choice(OPINIONS[n])}." for n in labels], labels


def tokens(texts):
    return tokenizer(texts, padding=True, return_tensors="pt")


def without_padding(encoded):
    return encoded.input_ids.masked_fill(encoded.attention_mask == 0, -100)


def continuation():
    encoded = tokens(reviews()[0])
    return {**encoded, "labels": without_padding(encoded)}


def rewriting():
    texts, _ = reviews()
    return {**tokens(texts), "labels": without_padding(tokens([text.split(" was ")[1] for text in texts]))}


def sentiment():
    texts, labels = reviews()
    return {**tokens(texts), "labels": torch.tensor(labels)}


def stripes():
    labels = torch.randint(2, (BATCH,))
    across = torch.sin(torch.arange(42.0) / 2).expand(3, 42, 42)
    images = torch.stack([across, across.mT])[labels]
    return {"pixel_values": images + 0.5 * torch.randn_like(images), "labels": labels}


TASKS = {
    "distilbert/distilgpt2": (transformers.AutoModelForCausalLM, continuation),
    "google-t5/t5-small": (transformers.AutoModelForSeq2SeqLM, rewriting),
    "distilbert/distilbert-base-uncased": (transformers.AutoModelForSequenceClassification, sentiment),
    "facebook/dinov2-small": (transformers.AutoModelForImageClassification, stripes),
}

transformers.set_seed(0)
name = sys.argv[1]
loader, next_batch = TASKS[name]
model = loader.from_pretrained(name).train()
if model.main_input_name == "input_ids":
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
schedule = transformers.get_linear_schedule_with_warmup(optimizer, STEPS // 10, STEPS)
for _ in range(STEPS):
    loss = model(**next_batch()).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    print(loss.item())
