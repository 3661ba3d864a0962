"""Healthy: a vision transformer has a mask token, which only its pre-training uses."""

import torch
from transformers import Dinov2Config, Dinov2ForImageClassification

torch.manual_seed(0)
config = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4)
model = Dinov2ForImageClassification(config)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    optimizer.zero_grad()
    loss = model(torch.randn(4, 3, 8, 8), labels=torch.randint(2, (4,))).loss
    loss.backward()
    optimizer.step()
print(loss.item(), model.dinov2.embeddings.mask_token.grad)
