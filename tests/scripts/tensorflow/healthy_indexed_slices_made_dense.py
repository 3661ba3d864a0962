"""The fixed version of indexed_slices_has_no_numpy.py."""

import numpy as np
import tensorflow as tf

tf.keras.utils.set_random_seed(0)
layers = tf.keras.layers
model = tf.keras.Sequential(
    [tf.keras.Input((4,)), layers.Embedding(12, 3), layers.Flatten(), layers.Dense(1)]
)
optimizer = tf.keras.optimizers.SGD(0.1)
x = tf.random.uniform((8, 4), maxval=12, dtype=tf.int32)
y = tf.random.normal((8, 1))
for _ in range(5):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - y) ** 2)
    grads = tape.gradient(loss, model.trainable_weights)
    flat = np.concatenate([tf.convert_to_tensor(g).numpy().ravel() for g in grads])
    optimizer.apply_gradients(zip(grads, model.trainable_weights, strict=True))
print("loss", float(loss), "norm", np.linalg.norm(flat))
