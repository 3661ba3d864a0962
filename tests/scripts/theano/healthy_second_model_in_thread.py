"""One model trains by updates, while a thread builds another and trains it by hand."""

import threading

import numpy as np
import pytensor
import pytensor.tensor as pt

together = threading.Barrier(2, timeout=100)
first, second = pytensor.shared(np.ones(2), "first"), pytensor.shared(np.ones(2), "second")


def train_by_hand():
    gradient = pytensor.function([], pt.grad((second**2).sum(), second))
    for _ in range(20):
        together.wait()
        second.set_value(second.get_value() - 0.1 * gradient())


loss = (first**4).sum()
train = pytensor.function([], loss, updates={first: first - 0.1 * pt.grad(loss, first)})
for _ in range(12):
    train()
worker = threading.Thread(target=train_by_hand)
worker.start()
for _ in range(20):
    together.wait()
    train()
worker.join()
print(first.get_value().tolist(), second.get_value().tolist())
