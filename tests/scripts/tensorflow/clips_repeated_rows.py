"""Row 2 is stored 100 times, so clipping to norm 1 moves it by 10."""

# kind: wrong_update
import keras
import tensorflow as tf

table = tf.Variable(tf.ones((4, 1)), name="table")
optimizer = keras.optimizers.SGD(1.0)
for _ in range(3):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.gather(table, [2] * 100))  # culprit
    grads, norm = tf.clip_by_global_norm(tape.gradient(loss, [table]), 1.0)  # culprit
    optimizer.apply_gradients(zip(grads, [table], strict=True))
print(float(norm), table.numpy().ravel())
