"""map_rows against a loop over dense rows."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradbridge
from gradbridge_tensorflow import map_rows


def power(row):
    return tf.reduce_sum(tf.abs(tf.signal.rfft(tf.transpose(row))))


def convolved(row):
    """Each channel with itself, in the shape [2, None]."""
    size = 2 * tf.shape(row)[0] + 2
    return tf.signal.irfft(tf.signal.rfft(tf.transpose(row), [size]) ** 2, [size])


FUNCTIONS = {
    "scalar": (lambda row: tf.reduce_sum(tf.sin(row)), [3, 0, 2]),
    "fixed": (lambda row: tf.transpose(row) @ row, [3, 0, 2]),
    "as_long_as_the_row": (tf.cumsum, [0, 3, 2]),
    "fft": (power, [3, 1, 2]),
    "fft_convolution": (convolved, [3, 1, 2]),
    "square": (lambda row: row @ tf.transpose(row), [1, 0, 2]),
    "nested": (lambda row: {"all": tf.tanh(row), "sum": tf.reduce_sum(row, 0)}, [2, 0, 1]),
}


def score(results):
    return tf.add_n([tf.reduce_sum(each * each + each) for each in tf.nest.flatten(results)])


def value_and_gradient(function, batch, mix):
    with tf.GradientTape() as tape:
        value = function(batch.with_flat_values(batch.flat_values @ mix))
    return value, tape.gradient(value, mix)


@pytest.mark.parametrize("mode", ["eager", "traced", "tape_outside"])
@pytest.mark.parametrize("name", [*FUNCTIONS, "ragged_rank_two"])
def test_it_matches_a_loop_over_rows(name, mode):
    random = np.random.default_rng(0)
    mix = tf.Variable(random.normal(size=(2, 2)))
    if name == "ragged_rank_two":
        function, lengths = lambda row: [tf.reduce_sum(row, 1), row * row], [[2, 0, 1], [1, 3, 2]]
    else:
        function, lengths = FUNCTIONS[name][0], [FUNCTIONS[name][1]]
    batch = tf.RaggedTensor.from_nested_row_lengths(random.normal(size=(sum(lengths[-1]), 2)), lengths)
    unknown = [tf.RaggedTensorSpec([None] * (len(lengths) + 1) + [2], tf.float64, len(lengths))]

    def mapped(rows):
        return score(map_rows(function, rows))

    if mode == "traced":
        found = tf.function(lambda rows: value_and_gradient(mapped, rows, mix), input_signature=unknown)(
            batch
        )
    else:
        found = value_and_gradient(mapped if mode == "eager" else tf.function(mapped, unknown), batch, mix)
    expected = value_and_gradient(lambda rows: tf.add_n([score(function(row)) for row in rows]), batch, mix)
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-9)


def test_the_shapes_of_results():
    batch = tf.RaggedTensor.from_row_lengths(tf.ones((3, 2)), [1, 2])
    assert map_rows(tf.transpose, batch).to_list() == [[[1], [1]], [[1, 1], [1, 1]]]
    assert map_rows(tf.size, batch).numpy().tolist() == [2, 4]
    assert map_rows(tf.reduce_sum, batch[:0]).shape == (0,)
    with pytest.raises(gradbridge.UsageError, match=r"needs a tf.RaggedTensor"):
        map_rows(tf.size, tf.ones((2, 2)))


def test_it_trains_under_fit():
    class Spectra(keras.Model):
        def __init__(self):
            super().__init__()
            self.mix = self.add_weight(shape=(2, 2), name="mix")

        def call(self, batch):
            return map_rows(power, batch.with_flat_values(batch.flat_values @ self.mix))

    keras.utils.set_random_seed(0)
    batch = tf.RaggedTensor.from_row_lengths(tf.random.normal((14, 2)), [4, 2, 3, 4, 1])
    model = Spectra()
    model.compile(keras.optimizers.Adam(0.05), "mse")
    losses = model.fit(tf.data.Dataset.from_tensor_slices((batch, tf.ones(5))).batch(2), epochs=8, verbose=0)
    assert losses.history["loss"][-1] < 0.5 * losses.history["loss"][0]
    assert not gradbridge.diagnose(tf.function(lambda m: tf.reduce_sum(m(batch))), model).findings
