"""Two critic updates and one generator update in one tf.function."""

import keras
import tensorflow as tf

keras.utils.set_random_seed(0)
generator = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
critic = keras.Sequential(
    [keras.Input((3,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1, use_bias=False)]
)
for_critic, for_generator = keras.optimizers.SGD(), keras.optimizers.SGD()


def update(optimizer, tape, loss, model):
    optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights, strict=True))


@tf.function
def step(real, noise):
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(critic(generator(noise))) - tf.reduce_mean(critic(real))
        update(for_critic, tape, loss, critic)
    with tf.GradientTape() as tape:
        fooled = -tf.reduce_mean(critic(generator(noise)))
    update(for_generator, tape, fooled, generator)
    return loss


# With Keras 2 the digits differ between two plain runs too.
print(all(abs(step(tf.random.normal((8, 3)), tf.random.normal((8, 2)))) < 100 for _ in range(15)))
