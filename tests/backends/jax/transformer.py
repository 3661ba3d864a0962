"""A GPT-2 in linen, for the tests and the benchmarks."""

from collections.abc import Callable

import flax.linen as nn
import jax
import numpy as np
import optax


class Block(nn.Module):
    heads: int
    after_mlp: Callable | None = None

    @nn.compact
    def __call__(self, x, mask):
        attention = nn.MultiHeadDotProductAttention(self.heads, use_bias=False, name="attention")
        x = x + attention(nn.LayerNorm(name="ln_1")(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1], name="fc")(nn.LayerNorm(name="ln_2")(x)))
        if self.after_mlp:
            hidden = self.after_mlp(hidden)
        return x + nn.Dense(x.shape[-1], name="proj")(hidden)


class GPT(nn.Module):
    layers: int = 4
    width: int = 128
    vocabulary: int = 1000
    fault: Callable | None = None
    """Applied inside the MLP of the second block."""

    @nn.compact
    def __call__(self, ids):
        tokens = nn.Embed(self.vocabulary, self.width, name="wte")
        x = tokens(ids) + nn.Embed(ids.shape[1], self.width, name="wpe")(np.arange(ids.shape[1]))
        mask = nn.make_causal_mask(ids)
        for index in range(self.layers):
            x = Block(4, self.fault if index == 1 else None, name=f"h{index}")(x, mask)
        return tokens.attend(nn.LayerNorm(name="ln_f")(x))


def build(model, batch=(4, 64)):
    """The loss, the parameters and a batch."""
    rng = np.random.default_rng(0)
    ids = jax.device_put(rng.integers(model.vocabulary, size=batch, dtype=np.int32))
    shapes = jax.eval_shape(model.init, jax.random.key(0), ids)["params"]
    params = jax.tree.map(
        lambda leaf: jax.device_put(rng.normal(0, 0.1, leaf.shape).astype(leaf.dtype)), shapes
    )

    def loss(params, ids):
        logits = model.apply({"params": params}, ids)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).mean()

    return loss, params, ids
