"""Every gradient is NaN, so the loss scale halves to 0 and nothing ever trains."""

# kind: backward
import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((4,)),
        keras.layers.Dense(8, "relu", dtype="mixed_float16"),
        keras.layers.Dense(1, dtype="float32"),
    ]
)


def distance(y, p):
    return tf.sqrt(tf.reduce_sum(tf.square((y - p) * tf.cast(y > 0, p.dtype)), -1))  # culprit


model.compile(keras.mixed_precision.LossScaleOptimizer(keras.optimizers.Adam()), distance, jit_compile=False)
x, y = np.random.randn(256, 4).astype("float32"), np.random.randn(256, 1).astype("float32")
print(model.fit(x, y, batch_size=8, epochs=6, verbose=0).history)
