"""Graph classification with torch_geometric, whose first layer takes its size from the first batch."""

# kind: non_differentiable
# names: convolution.lin.weight attention.att_src head.weight
import sys

import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv, GCNConv, global_mean_pool


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = GCNConv(-1, 8)
        self.attention = GATConv(8, 4, heads=2, dropout=0.1)
        self.head = torch.nn.Linear(8, 2)

    def forward(self, batch):
        nodes = self.convolution(batch.x, batch.edge_index).relu()
        if "cut" in sys.argv:
            nodes = (nodes > 0).float()  # culprit
        return self.head(global_mean_pool(self.attention(nodes, batch.edge_index), batch.batch))


torch.manual_seed(0)
graphs = [Data(torch.randn(6, 3), torch.randint(6, (2, 12)), y=torch.tensor([n % 2])) for n in range(16)]
model = Classifier()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(3):
    for batch in DataLoader(graphs, batch_size=4, shuffle=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(batch), batch.y)
        loss.backward()
        optimizer.step()
    print(loss.item())
