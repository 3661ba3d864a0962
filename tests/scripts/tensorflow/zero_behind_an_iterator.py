"""A compiled step that reads an iterator cannot be replayed, so its zero needs --eager."""

# kind: zeroed
# options: --eager

import keras
import tensorflow as tf

keras.utils.set_random_seed(0)
weight, batches = tf.Variable([1.0, 2.0]), iter(tf.data.Dataset.from_tensor_slices(tf.ones((4, 2))))


@tf.function
def step():
    with tf.GradientTape() as tape:
        hidden = tf.nn.relu(weight * next(batches) - 9)  # culprit
        loss = tf.reduce_sum(hidden)
    weight.assign_sub(tape.gradient(loss, weight))


for _ in range(4):
    step()
