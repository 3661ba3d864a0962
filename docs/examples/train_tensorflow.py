"""The loss falls a little, and the encoder never learns."""

import tensorflow as tf

tf.random.set_seed(0)
encoder = tf.Variable(tf.random.normal((8, 4)), name="encoder")
codes = tf.Variable(tf.random.normal((4, 8)), name="codes")
optimizer = tf.keras.optimizers.SGD(0.1)
x = tf.random.normal((64, 8))

for _ in range(5):
    with tf.GradientTape() as tape:
        code = tf.argmax(x @ encoder, -1)
        loss = tf.reduce_mean(tf.square(tf.gather(codes, code) - x))
    optimizer.apply_gradients(zip(tape.gradient(loss, [encoder, codes]), [encoder, codes], strict=True))
print(f"final loss {loss:.3f}")
