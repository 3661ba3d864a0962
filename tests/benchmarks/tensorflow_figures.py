"""TensorFlow's figures. The model is a GPT-2 with 4 layers of width 128, on a batch of 4 x 64."""

import keras
import numpy as np
import tensorflow as tf

import gradbridge
from tests.benchmarks.measuring import (
    Figure,
    compiled_watch_figures,
    peak_mib,
    time_ratio,
    watched_ratio,
)

VOCABULARY, WIDTH, LAYERS, BATCH = 1000, 128, 4, (4, 64)
ROWS = 50_000


def gpt():
    keras.utils.set_random_seed(0)
    tokens = keras.Input(BATCH[1:], dtype="int32")
    x = keras.layers.Embedding(VOCABULARY, WIDTH)(tokens)
    for _ in range(LAYERS):
        h = keras.layers.LayerNormalization()(x)
        x = x + keras.layers.MultiHeadAttention(4, WIDTH // 4)(h, h, use_causal_mask=True)
        h = keras.layers.Dense(4 * WIDTH, "gelu")(keras.layers.LayerNormalization()(x))
        x = x + keras.layers.Dense(WIDTH)(h)
    model = keras.Model(tokens, keras.layers.Dense(VOCABULARY)(keras.layers.LayerNormalization()(x)))
    return model, tf.random.uniform(BATCH, 0, VOCABULARY, tf.int32)


def loss(model, tokens, between=tf.identity):
    logits = between(model(tokens))
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tokens, logits))


def step(model, tokens):
    with tf.GradientTape() as tape:
        value = loss(model, tokens)
    return value, tape.gradient(value, model.trainable_variables)


def prepared(name):
    """For `peak_mib`. A tiny model is diagnosed first, so that imports are not counted."""
    model, tokens = gpt()
    gradbridge.diagnose(lambda p: tf.square(p[0]), [tf.Variable(1.0)])
    return (
        (lambda: step(model, tokens)) if name == "step" else lambda: gradbridge.diagnose(loss, model, tokens)
    )


def checked_step(model, tokens):
    tf.debugging.enable_check_numerics()
    try:
        step(model, tokens)
    finally:
        tf.debugging.disable_check_numerics()


def dense_figures():
    random = np.random.default_rng(0)
    rows, values = tf.constant(random.integers(0, ROWS, ROWS // 2)), tf.random.normal((ROWS // 2, WIDTH))
    slices = tf.IndexedSlices(values, rows, tf.constant([ROWS, WIDTH]))
    indices = tf.constant(random.integers(0, (ROWS, WIDTH), (ROWS * 4, 2)))
    sparse = tf.SparseTensor(indices, tf.random.normal((ROWS * 4,)), (ROWS, WIDTH))
    lengths = random.integers(0, WIDTH + 1, ROWS)
    ragged = tf.RaggedTensor.from_row_lengths(tf.random.normal((lengths.sum(),)), lengths)
    forms = [
        (slices, "unsorted_segment_sum", lambda: tf.math.unsorted_segment_sum(values, rows, ROWS)),
        (sparse, "scatter_nd", lambda: tf.scatter_nd(indices, sparse.values, sparse.dense_shape)),
        (ragged, "to_tensor", ragged.to_tensor),
    ]
    for gradient, name, native in forms:
        ratio = time_ratio(lambda: gradbridge.densify(gradient), native, 2)  # noqa: B023
        yield Figure(f"densify, {type(gradient).__name__}", f"{name}", ratio, 1.1)


def figures():
    model, tokens = gpt()

    def plain():
        return step(model, tokens)

    def diagnosing(*between):
        return time_ratio(lambda: gradbridge.diagnose(loss, model, tokens, *between), plain, 6)

    peaks = {name: peak_mib(__name__, "prepared", name) for name in ("step", "diagnose")}
    yield Figure("diagnose, healthy", "eager step", diagnosing(), 1.4, peaks["diagnose"])
    yield Figure("diagnose, with a cut", "eager step", diagnosing(tf.stop_gradient))
    yield Figure("diagnose, with a NaN", "eager step", diagnosing(lambda x: x * tf.math.log(x)))
    yield Figure(
        "enable_check_numerics", "eager step", time_ratio(lambda: checked_step(model, tokens), plain)
    )
    yield Figure(
        "diagnose, peak memory",
        "eager step",
        peaks["diagnose"] / peaks["step"],
        1.2,
        peaks["diagnose"],
    )
    repeated = time_ratio(lambda: gradbridge.value_and_grad(loss, model, tokens), plain, 6)
    yield Figure("value_and_grad", "eager step", repeated, 1.1)
    yield Figure("watch, after its traced steps", "eager step", watched_ratio(plain), 1.03)
    yield from compiled_watch_figures(lambda: tf.function(plain), "step under tf.function")
    yield from dense_figures()
