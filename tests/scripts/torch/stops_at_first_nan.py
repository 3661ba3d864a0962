"""A probability underflows after the traced steps, and the loop stops at its first NaN loss."""

# kind: forward
import torch

torch.manual_seed(0)
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
x, y = torch.eye(2), torch.eye(2)
for step in range(1, 400):
    optimizer.zero_grad()
    p = torch.softmax(model(x) * 1.02**step, -1)
    loss = -(y * torch.log(p)).mean()  # culprit
    loss.backward()
    optimizer.step()
    if loss.isnan():
        print("NaN loss at step", step, "; NaN gradient:", bool(model.weight.grad.isnan().any()))
        break
