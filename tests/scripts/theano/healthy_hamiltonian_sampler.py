"""Each variable moves by the other's gradient, and most proposals are rejected."""

import numpy as np
import pytensor

rng = np.random.default_rng(0)
q, p = pytensor.shared(np.ones(2), name="q"), pytensor.shared(np.ones(2), name="p")
energy = (q**2).sum() / 2 + (p**2).sum() / 2
by_q, by_p = pytensor.grad(energy, [q, p])
move = pytensor.function([], energy, updates={q: q + 0.6 * by_p, p: p - 0.6 * by_q}, mode="FAST_COMPILE")
for _ in range(40):
    start = q.get_value()
    p.set_value(rng.normal(size=2))
    energies = [move() for _ in range(5)]
    if np.log(rng.uniform()) > energies[0] - energies[-1]:
        q.set_value(start)
print(q.get_value())
