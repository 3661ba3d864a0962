"""A sequence model in a custom loop. The flags choose how it runs and which fault it has."""

import sys

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
tokens = np.random.randint(0, 9, (8, 4))
labels = np.random.normal(size=(8, 1)).astype("float32")
layers = [keras.layers.Embedding(9, 3), keras.layers.GRU(3), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((4,), dtype="int32"), *layers])
optimizer = keras.optimizers.Adam(0.01)


def train_step(x, y):
    with tf.GradientTape() as tape:
        errors = tf.square(model(x, training=True) - y + tf.random.normal((8, 1), stddev=0.01))
        loss = tf.reduce_mean(errors)
    if "--faulty" in sys.argv:
        loss = tf.reduce_sum(errors) / len(y)  # culprit
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))  # noqa: B905
    return loss


step = train_step if "--eager" in sys.argv else tf.function(train_step)
for number in range(14):
    print(number, float(step(tf.constant(tokens), tf.constant(labels))).hex())
print([weight.tobytes().hex() for weight in model.get_weights()])
