"""A VQ-VAE holds three stop_gradients and an argmin, and each of its terms still trains something."""

import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

EXPECT = {"*": "ok"}


def build():
    rng = np.random.default_rng(0)
    shapes = {"encoder": (4, 2), "codebook": (5, 2), "decoder": (2, 4)}

    def loss(params, x):
        code = x @ params["encoder"]
        nearest = jnp.argmin(jnp.sum((code[:, None] - params["codebook"]) ** 2, axis=-1), axis=-1)
        chosen = params["codebook"][nearest]
        rebuilt = (code + stop_gradient(chosen - code)) @ params["decoder"]
        commitment = jnp.mean((code - stop_gradient(chosen)) ** 2)
        return jnp.mean((rebuilt - x) ** 2) + jnp.mean((stop_gradient(code) - chosen) ** 2) + 0.25 * commitment

    params = {name: jnp.asarray(rng.normal(size=shape)) for name, shape in shapes.items()}
    return {"loss": loss, "params": params, "args": (rng.normal(size=(8, 4)),)}
