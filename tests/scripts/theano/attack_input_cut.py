"""An attack whose input is quantised on its way into a fixed model."""

# kind: non_differentiable
import numpy as np
import pytensor
import pytensor.tensor as pt

image = pt.dvector("image")
pixels = pt.floor(255 * image) / 255  # culprit
slope = pytensor.function([image], pt.grad(pt.tanh(pixels @ np.arange(3.0)), image))
point = np.full(3, 0.5)
for _ in range(3):
    point += 0.01 * np.sign(slope(point))
