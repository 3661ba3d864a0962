"""A TD target is computed under the tape, by a network that is copied by hand."""

import keras
import tensorflow as tf

keras.utils.set_random_seed(0)
online, target = (keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]) for _ in range(2))
optimizer, weights = keras.optimizers.SGD(), online.trainable_variables
for _ in range(15):
    now, later, reward = tf.random.normal((8, 3)), tf.random.normal((8, 3)), tf.random.normal((8, 1))
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((reward + 0.9 * target(later) - online(now)) ** 2)
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
    pairs = zip(target.get_weights(), online.get_weights(), strict=True)
    target.set_weights([0.9 * old + 0.1 * new for old, new in pairs])
print(float(loss))
