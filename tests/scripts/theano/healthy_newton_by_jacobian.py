"""The only derivative of the script is a Jacobian."""

import numpy as np
import pytensor
import pytensor.tensor as pt

x = pt.dvector("x")
residual = pt.stack([x[0] ** 2 - 2, x[0] * x[1] - 1])
evaluate = pytensor.function([x], [residual, pytensor.gradient.jacobian(residual, x)])
point = np.ones(2)
for _ in range(4):
    value, slope = evaluate(point)
    point = point - np.linalg.solve(slope, value)
print(point.tolist())
