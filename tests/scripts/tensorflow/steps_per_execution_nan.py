"""The gradient is NaN from step 1, under steps_per_execution. The sqrt should be named."""

# kind: backward
import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)

model = keras.Sequential(
    [keras.Input((4,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(1, dtype="float32")]
)


def distance(y, p):
    return tf.sqrt(tf.reduce_sum(tf.square((y - p) * tf.cast(y > 0, p.dtype)), -1))  # culprit


model.compile("adam", distance, steps_per_execution=4)
x, y = np.random.randn(256, 4).astype("float32"), np.random.randn(256, 1).astype("float32")
print(model.fit(x, y, batch_size=8, epochs=6, verbose=0).history)
