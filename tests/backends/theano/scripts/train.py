"""A classifier in the style of the Theano tutorials, for either library. Arguments: library, fault."""

import importlib
import sys

import numpy as np

library = importlib.import_module(sys.argv[1])
tt = importlib.import_module(f"{sys.argv[1]}.tensor")
fault = sys.argv[2] if len(sys.argv) > 2 else None
rng = np.random.RandomState(0)


class Layer:
    def __init__(self, inputs, outputs):
        self.W = library.shared(rng.randn(inputs, outputs), name="W")  # culprit
        self.b = library.shared(np.zeros(outputs), name="b")
        self.params = [self.W, self.b]


hidden_layer, output_layer = Layer(3, 4), Layer(4, 1)
params = hidden_layer.params + output_layer.params
if fault == "disconnected":
    spare_layer = Layer(4, 4)
    params.append(spare_layer.W)

x, y, index = tt.dmatrix("x"), tt.dmatrix("y"), tt.lscalar("index")
hidden = tt.tanh(tt.dot(x, hidden_layer.W) + hidden_layer.b)
if fault == "rounded":
    hidden = tt.floor(4 * hidden) / 4  # culprit
if fault == "saturated":
    hidden = tt.clip(hidden + 3, 0, 1)  # culprit
cost = tt.mean((tt.dot(hidden, output_layer.W) + output_layer.b - y) ** 2)
cost = library.printing.Print("cost")(cost)

data = rng.randn(32, 3)
inputs, targets = library.shared(data), library.shared(np.sin(data.sum(axis=1, keepdims=True)))
batch = slice(8 * index, 8 * (index + 1))
updates = [(param, param - 0.1 * tt.grad(cost, param)) for param in params]
train = library.function([index], cost, updates=updates, givens={x: inputs[batch], y: targets[batch]})
validate = library.function([], cost, givens={x: inputs, y: targets})

for step in range(20):
    print(step, repr(float(train(step % 4))), repr(float(validate())))
