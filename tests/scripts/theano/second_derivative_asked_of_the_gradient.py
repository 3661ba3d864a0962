"""The cost does not depend on its own gradient."""

# kind: never_read
import numpy as np
import pytensor
import pytensor.tensor as T

point = T.vector("point")
cost = T.sum(T.cosh(point - 1.0))
slope = T.grad(cost, point)  # culprit
curvature = T.grad(cost, slope)  # culprit
newton = pytensor.function([point], [cost, point - slope / curvature], mode="FAST_COMPILE")
guess = np.array([3.0, -1.5])
for _ in range(4):
    value, guess = newton(guess)
print("cost", value)
