"""TensorFlow takes its devices only before it first runs, so they are set when the tests are collected."""

from contextlib import suppress

import tensorflow as tf

with suppress(RuntimeError):
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
