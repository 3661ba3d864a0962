"""TensorFlow's figures. The model is a GPT-2 with 4 layers of width 128, on a batch of 4 x 64."""

import keras
import numpy as np
import tensorflow as tf

import gradbridge
from tests.benchmarks import measuring
from tests.benchmarks.measuring import cost_of, peak_ratio, time_ratio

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


def cost(name):
    """A tiny model is diagnosed first, so that imports are not counted."""
    model, tokens = gpt()
    gradbridge.diagnose(lambda p: tf.square(p[0]), [tf.Variable(1.0)])
    return cost_of(
        lambda: step(model, tokens) if name == "plain" else gradbridge.diagnose(loss, model, tokens)
    )


def trainer(compile_step=lambda function: function):
    (model, tokens), optimizer = gpt(), keras.optimizers.Adam(1e-4)
    optimizer.build(model.trainable_variables)

    @compile_step
    def train(tokens):
        value, gradients = step(model, tokens)
        optimizer.apply(gradients, model.trainable_variables)
        return value

    return lambda: train(tokens)


def compiled_trainer():
    return trainer(tf.function)


def checked_step(model, tokens):
    tf.debugging.enable_check_numerics()
    try:
        step(model, tokens)
    finally:
        tf.debugging.disable_check_numerics()


def densify_ratio():
    rows = tf.constant(np.random.default_rng(0).integers(0, ROWS, ROWS // 2))
    values = tf.random.normal((ROWS // 2, WIDTH))
    slices = tf.IndexedSlices(values, rows, tf.constant([ROWS, WIDTH]))
    return time_ratio(
        lambda: gradbridge.densify(slices), lambda: tf.math.unsorted_segment_sum(values, rows, ROWS)
    )


def figures():
    model, tokens = gpt()

    def ratio(work, *arguments, pairs=15):
        return time_ratio(lambda: work(*arguments), lambda: step(model, tokens), pairs)

    return {
        measuring.HEALTHY: ratio(gradbridge.diagnose, loss, model, tokens),
        measuring.WITH_NAN: ratio(
            gradbridge.diagnose, loss, model, tokens, lambda x: x * tf.math.log(x), pairs=5
        ),
        measuring.PEAK: peak_ratio(__name__, "diagnose", "plain"),
        measuring.VALUE_AND_GRAD: ratio(gradbridge.value_and_grad, loss, model, tokens),
        measuring.DENSIFY: densify_ratio(),
        measuring.NAN_CHECK: ratio(checked_step, model, tokens, pairs=3),
    }
