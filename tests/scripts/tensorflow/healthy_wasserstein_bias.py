"""A Wasserstein critic's last bias cancels out of its loss."""

import keras
import tensorflow as tf

keras.utils.set_random_seed(0)
critic = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])
optimizer = keras.optimizers.SGD()


@tf.function
def step(real, fake):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(critic(fake)) - tf.reduce_mean(critic(real))
    optimizer.apply_gradients(zip(tape.gradient(loss, critic.weights), critic.weights, strict=True))
    return loss


print([float(step(tf.random.normal((8, 3)) + 1, tf.random.normal((8, 3)))) for _ in range(120)][-1])
