"""Compiled training with the optimizers that real scripts use, one step a call or several."""

from functools import partial

import jax
import keras
import numpy as np
import optax
import tensorflow as tf

from gradbridge.testing import Training
from gradbridge.watching.schedule import MAX_HELD_BYTES
from tests.backends.jax.blocks import BLOCKS as JAX
from tests.backends.tensorflow.blocks import BLOCKS as TENSORFLOW
from tests.backends.tensorflow.helpers import keras_2
from tests.backends.tensorflow.routes import by_fit
from tests.backends.theano import blocks as pytensor

RATE = 1e-3


def training(blocks, activation, factors, size=MAX_HELD_BYTES):
    """One weight has `size` bytes. Each batch is new, positive, and multiplied by one of `factors`."""

    def loss(p, x):
        error = blocks.matmul(activation(blocks.matmul(x, p["a"])) + x, p["b"]) - 1.0
        return 0.03 * blocks.sum(error * error) + 1e-6 * blocks.sum(p["wide"] * p["wide"])

    draw = np.random.default_rng(0).uniform
    shapes = {"a": (4, 4), "b": (4, 4), "wide": (size // 4096, 1024)}
    weights = {key: draw(0.4, 0.6, shape).astype(np.float32) for key, shape in shapes.items()}
    return Training(weights, loss, [(f * draw(0.5, 1.5, (8, 4))).astype(np.float32) for f in factors], RATE)


def with_optax(optimizer, steps=1, donates=True):
    def train(run):
        def step(state, batch):
            weights, moments = state
            updates, moments = optimizer.update(jax.grad(run.loss)(weights, batch), moments, weights)
            return (optax.apply_updates(weights, updates), moments), None

        call = jax.jit(step if steps == 1 else partial(jax.lax.scan, step), donate_argnums=[0] * donates)
        weights = jax.tree.map(jax.numpy.array, dict(run.weights))
        state, batches = (weights, optimizer.init(weights)), run.batches
        for at in range(0, len(batches), steps):
            state, _ = call(state, batches[at] if steps == 1 else np.stack(batches[at : at + steps]))
        return jax.device_get(state[0])

    return JAX, train


def with_keras(name, library=keras, steps=1, xla=False, **settings):
    def train(run):
        make = (
            getattr(library.optimizers.legacy, name[7:])
            if "legacy" in name
            else getattr(library.optimizers, name)
        )
        options = {"optimizer": make(RATE, **settings), "steps_per_execution": steps, "jit_compile": xla}
        return by_fit(library, options, run)

    return TENSORFLOW, train


def tensorflow_by_hand(run):
    params = {key: tf.Variable(start, name=key) for key, start in run.weights.items()}
    speeds = {key: tf.Variable(0 * start, trainable=False) for key, start in run.weights.items()}

    @tf.function
    def step(batch):
        with tf.GradientTape() as tape:
            loss = run.loss(params, batch)
        for key, gradient in tape.gradient(loss, params).items():
            params[key].assign_sub(RATE * speeds[key].assign(0.9 * speeds[key] + gradient))

    for batch in run.batches:
        step(batch)
    return {key: variable.numpy() for key, variable in params.items()}


def pytensor_adam(run):
    params, batch, loss, grads = pytensor.differentiated(run)
    updates, number = [], np.float32
    for p, g in grads.items():
        m, v = (pytensor.library.shared(0 * p.get_value()) for _ in range(2))
        mean, square = number(0.9) * m + number(0.1) * g, number(0.999) * v + number(0.001) * g * g
        updates += [(m, mean), (v, square), (p, p - number(RATE / 10) * mean / (square**0.5 + number(1e-8)))]
    step = pytensor.compiled([batch], loss, updates)
    for values in run.batches:
        step(values)
    return {key: p.get_value() for key, p in params.items()}


_CLIPPED = optax.chain(optax.clip_by_global_norm(0.01), optax.adamw(optax.cosine_decay_schedule(RATE, 99)))
SINGLE = {
    "Optax, clipped AdamW on a schedule": with_optax(_CLIPPED),
    "Optax, RMSprop without donation": with_optax(optax.rmsprop(RATE), donates=False),
    "Optax, accumulating": with_optax(optax.MultiSteps(optax.sgd(RATE), 4)),
    "Keras, AdamW under XLA": with_keras("AdamW", xla=True, global_clipnorm=0.01),
    "Keras 2, fused Adam": with_keras("legacy.Adam", keras_2),
    "TensorFlow, momentum by hand": (TENSORFLOW, tensorflow_by_hand),
    "PyTensor, Adam": (pytensor.BLOCKS, pytensor_adam),
}
LOOPS = {
    "a donating scan": with_optax(optax.adam(RATE), steps=4),
    "a scan": with_optax(optax.sgd(RATE), steps=4, donates=False),
    "Keras, four steps a call": with_keras("Adam", steps=4),
    "Keras 2, four steps a call under XLA": with_keras("SGD", keras_2, steps=4, xla=True),
}
