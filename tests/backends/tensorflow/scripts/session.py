"""A TF1 classifier in a session."""

import sys

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
tf.set_random_seed(0)
features = tf.placeholder(tf.float32, (None, 3))
labels = tf.placeholder(tf.float32, (None,))
hidden = tf.Variable(tf.random_normal((3, 4)))
output = tf.get_variable("output", (4, 2))
logits = tf.nn.dropout(tf.tanh(features @ hidden), rate=0.1) @ output
predicted = tf.nn.softmax(logits)[:, 1]
if "--faulty" in sys.argv:
    predicted = tf.cast(tf.argmax(logits, 1), tf.float32)  # culprit
loss = tf.reduce_mean(tf.square(predicted - labels))
train = tf.train.AdamOptimizer(0.05).minimize(loss)

data = np.random.default_rng(0).normal(size=(16, 3))
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for _ in range(14):
        print(float(session.run([train, loss], {features: data, labels: data[:, 0] > 0})[1]).hex())
