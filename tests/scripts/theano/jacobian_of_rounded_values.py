"""A Jacobian that is all zeros."""

# kind: non_differentiable
import numpy as np
import pytensor
import pytensor.tensor as pt

x = pt.dvector("x")
levels = pt.floor(4 * x)  # culprit
print(pytensor.function([x], pytensor.gradient.jacobian(levels**2, x))(np.ones(2)))
