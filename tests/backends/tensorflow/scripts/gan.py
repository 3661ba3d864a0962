"""A GAN of plain modules. Each player's step is a tf.function, and the critic steps more often."""

import sys

import keras
import tensorflow as tf


class Network(tf.Module):
    def __init__(self, inputs, outputs):
        self.w = tf.Variable(tf.random.normal((inputs, outputs)))

    def __call__(self, x):
        return tf.tanh(x @ self.w)


tf.random.set_seed(0)
generator, critic = Network(2, 3), Network(3, 1)
generator_optimizer, critic_optimizer = keras.optimizers.Adam(), keras.optimizers.Adam()


def sample():
    fake = generator(tf.random.normal((8, 2)))
    if "--faulty" in sys.argv:
        fake = tf.stop_gradient(fake)  # culprit
    return fake


@tf.function
def critic_step(real):
    with tf.GradientTape() as tape:
        fake = sample()
        with tf.GradientTape() as inner:
            inner.watch(real)
            score = critic(real)
        penalty = tf.square(tf.norm(inner.gradient(score, real), axis=1) - 1)
        loss = tf.reduce_mean(critic(fake) - score) + tf.reduce_mean(penalty)
    critic_optimizer.apply_gradients([(tape.gradient(loss, critic.w), critic.w)])
    return loss


@tf.function
def generator_step():
    with tf.GradientTape() as tape:
        loss = -tf.reduce_mean(critic(sample()))
    generator_optimizer.apply_gradients([(tape.gradient(loss, generator.w), generator.w)])
    return loss


for _ in range(4):
    losses = [critic_step(tf.random.normal((8, 3))) for _ in range(3)]
    print([float(loss).hex() for loss in (*losses, generator_step())])
