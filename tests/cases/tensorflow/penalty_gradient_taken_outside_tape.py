"""The slope for a gradient penalty is taken after the training tape has closed, so
that tape knows nothing of the inner backward pass."""

import tensorflow as tf

EXPECT = {"w": "blocked/not_recorded"}


def step(p, x):
    with tf.GradientTape() as tape, tf.GradientTape() as inner:
        inner.watch(x)
        score = tf.tanh(x * p["w"])
    slope = inner.gradient(score, x)  # culprit: w
    penalty = tf.reduce_mean(tf.square(slope - 1))
    tape.gradient(penalty, p)
    return penalty


def build():
    return {"loss": step, "params": {"w": tf.Variable([0.5, -0.3])}, "args": (tf.constant([1.0, 2.0]),)}
