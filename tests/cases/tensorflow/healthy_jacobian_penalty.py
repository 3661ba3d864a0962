"""A contractive penalty differentiates the code with respect to the input, through
the vectorised loop of batch_jacobian."""

import tensorflow as tf

EXPECT = {"*": "ok"}


@tf.function
def contraction(p, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        code = tf.sigmoid(x @ p["w"] + p["b"])
    return tf.reduce_sum(tf.square(tape.batch_jacobian(code, x)))


def build():
    params = {"w": tf.Variable([[0.5, -1.0], [0.25, 2.0]]), "b": tf.Variable([0.1, 0.2])}
    return {"loss": contraction, "params": params, "args": (tf.constant([[1.0, 2.0], [0.5, -1.0]]),)}
