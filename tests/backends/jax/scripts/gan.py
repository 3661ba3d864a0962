"""A GAN with a gradient penalty. Its two networks name their layers alike."""

import sys
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

FAULTY = "--faulty" in sys.argv
rng = np.random.default_rng(0)


def network(*sizes):
    return [rng.normal(size=shape).astype(np.float32) for shape in pairwise(sizes)]


def apply(layers, x):
    return jnp.tanh(x @ layers[0]) @ layers[1]


def critic_loss(critic, generator, noise, real):
    fake = jax.lax.stop_gradient(apply(generator, noise))
    slopes = jax.vmap(jax.grad(lambda x: apply(critic, x)[0]))(real)
    return apply(critic, fake).mean() - apply(critic, real).mean() + jnp.mean(slopes**2)


def generator_loss(generator, critic, noise):
    fake = apply(generator, noise)
    if FAULTY:
        fake = jnp.round(fake)  # culprit
    return -apply(critic, fake).mean()


def descend(params, grads):
    return jax.tree.map(lambda value, grad: value - 0.01 * grad, params, grads)


@jax.jit
def train_step(generator, critic, noise, real):
    critic = descend(critic, jax.grad(critic_loss)(critic, generator, noise, real))
    loss, grads = jax.value_and_grad(generator_loss)(generator, critic, noise)
    return descend(generator, grads), critic, loss


generator, critic = network(3, 8, 2), network(2, 8, 1)
for _ in range(40):
    generator, critic, loss = train_step(generator, critic, rng.normal(size=(8, 3)), rng.normal(size=(8, 2)))
    print(float(loss).hex())
