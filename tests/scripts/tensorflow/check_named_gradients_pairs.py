"""Gradients that were mapped with tf.nest, or returned from a tf.function, should still give pairs()."""

import sys

import tensorflow as tf

import gradbridge

params = {"w": tf.Variable([1.0, 2.0])}


def grads():
    return gradbridge.value_and_grad(lambda p: tf.reduce_sum(p["w"] ** 2), params)[1]


bad = 0
for result in (tf.nest.map_structure(lambda g: tf.clip_by_norm(g, 1.0), grads()), tf.function(grads)()):
    try:
        assert result.pairs()[0][1] is params["w"]
    except KeyError as error:
        bad = 1
        print("pairs() raised", repr(error))
sys.exit(bad)
