"""A line search tries points at which the loss is NaN, and steps back from them."""

import numpy as np
import pytensor
import pytensor.tensor as pt

point = pt.dvector("point")
loss = (10 * point - pt.log(point)).sum()
both = pytensor.function([point], [loss, pytensor.grad(loss, point)], mode="FAST_COMPILE")
here = np.array([2.0, 3.0])
with np.errstate(invalid="ignore"):
    for _ in range(12):
        (value, slope), size = both(here), 1.0
        while not both(here - size * slope)[0] <= value:
            size /= 2
        here = here - size * slope
print(here)
