"""An ordinary training loop. The faulty one takes the error rate for its loss."""

import sys

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        h = self.encoder(x, src_key_padding_mask=torch.arange(5) >= torch.arange(len(x))[:, None] % 3 + 3)
        return self.head(h.mean(1))


torch.manual_seed(0)
model = Net()
data = torch.utils.data.TensorDataset(torch.randn(32, 5, 8), torch.randint(3, (32,)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for _ in range(4):
    model.train()
    for x, y in torch.utils.data.DataLoader(data, batch_size=8, shuffle=True):
        optimizer.zero_grad()
        logits = model(x)
        loss = nn.functional.cross_entropy(logits, y)
        if "faulty" in sys.argv:
            loss = (logits.argmax(1) != y).float().mean()  # culprit
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(loss.item())
    model.eval()
    with torch.no_grad():
        print(model(data.tensors[0]).double().sum().item())
