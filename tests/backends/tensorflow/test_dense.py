"""densify and value_and_grad, against NumPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import gradbridge
from tests.across.programs import seeded
from tests.backends.tensorflow.helpers import both_modes, name_of

seeds = st.integers(0, 2**32 - 1)


def traced(value, **options):
    """Densify under tf.function, with every size unknown that can be."""
    parts = tf.nest.flatten(value, expand_composites=True)
    specs = [tf.TensorSpec([None] * part.shape.rank, part.dtype) for part in parts]

    def function(*given):
        return gradbridge.densify(tf.nest.pack_sequence_as(value, given, expand_composites=True), **options)

    return tf.function(function, input_signature=specs)(*parts)


def random_slices(seed):
    random = np.random.default_rng(seed)
    shape, count = tuple(random.integers(1, 4, random.integers(1, 4))), random.integers(0, 6)
    rows, values = random.integers(0, shape[0], count), random.normal(size=(count, *shape[1:]))
    expected = np.zeros(shape)
    np.add.at(expected, rows, values)
    return tf.IndexedSlices(tf.constant(values), tf.constant(rows), tf.constant(shape)), expected


def random_sparse(seed):
    random = np.random.default_rng(seed)
    shape, count = random.integers(1, 4, random.integers(1, 4)), random.integers(0, 8)
    indices, values = random.integers(0, shape, (count, len(shape))), random.normal(size=count)
    expected = np.zeros(shape)
    np.add.at(expected, tuple(indices.T), values)
    return tf.SparseTensor(indices, values, shape), expected


def random_ragged(seed):
    random = np.random.default_rng(seed)
    lengths = [random.integers(0, 4, 3)]
    for _ in range(random.integers(0, 3)):
        lengths.append(random.integers(0, 3, lengths[-1].sum()))
    values = random.normal(size=(lengths[-1].sum(), 2))
    places = [(row,) for row in range(3)]
    for level in lengths:
        places = [
            (*place, index) for place, length in zip(places, level, strict=True) for index in range(length)
        ]
    expected = np.zeros((3, *(level.max(initial=0) for level in lengths), 2))
    for place, value in zip(places, values, strict=True):
        expected[place] = value
    return tf.RaggedTensor.from_nested_row_lengths(values, lengths), expected


forms = pytest.mark.parametrize("make", [random_slices, random_sparse, random_ragged])


@forms
@seeded()
@given(seeds)
def test_each_form(make, seed):
    gradient, expected = make(seed)
    dense = gradbridge.densify(gradient)
    assert isinstance(dense, tf.Tensor) and dense.dtype == tf.float64
    np.testing.assert_allclose(gradbridge.densify(gradient, to="numpy"), expected)
    assert dense.shape == expected.shape


@forms
@seeded(4)
@given(seeds)
def test_each_form_while_tracing(make, seed):
    gradient, expected = make(seed)
    np.testing.assert_allclose(traced(gradient), expected)


@forms
def test_it_stays_differentiable(make):
    gradient, _ = make(3)
    values = getattr(gradient, "flat_values", gradient.values)
    with tf.GradientTape() as tape:
        tape.watch(values)
        total = tf.reduce_sum(gradbridge.densify(gradient))
    np.testing.assert_array_equal(tf.convert_to_tensor(tape.gradient(total, values)), np.ones(values.shape))


@seeded(10)
@given(seeds)
def test_the_way_back_to_ragged(seed):
    ragged, expected = random_ragged(seed)
    np.testing.assert_array_equal(gradbridge.ragged_mask(ragged), expected != 0)
    assert gradbridge.to_ragged(2 * gradbridge.densify(ragged), ragged).to_list() == (2 * ragged).to_list()


def slices(rows, shape=(3, 2), dtype=tf.float32):
    return tf.IndexedSlices(tf.ones((len(rows), 2), dtype), tf.constant(rows), shape and tf.constant(shape))


def test_nested_slices():
    nested = tf.IndexedSlices(slices([1, 1], (2, 2)), tf.constant([0, 2]), tf.constant([3, 2]))
    np.testing.assert_array_equal(gradbridge.densify(nested), [[0, 0], [0, 0], [2, 2]])


def test_pairs_none_and_a_missing_shape():
    table, dense = tf.Variable(tf.zeros((3, 2)), name="table"), tf.ones(2)
    (gradient, variable), same = gradbridge.densify([(slices([2], None), table), dense])
    assert gradient.shape == (3, 2) and variable is table and same is dense
    assert gradbridge.densify([None]) == [None]
    np.testing.assert_array_equal(gradbridge.densify([None], like=[table])[0], np.zeros((3, 2)))
    with pytest.raises(gradbridge.DensifyError, match=r"'table'.*no dense_shape"):
        gradbridge.densify({"table": slices([2], None)})


@pytest.mark.parametrize(
    "gradient", [lambda: slices([3]), lambda: slices([-1]), lambda: tf.SparseTensor([[0, 2]], [1.0], [3, 2])]
)
def test_an_index_out_of_range(gradient):
    with pytest.raises(gradbridge.DensifyError, match=r"'table'.*out of range"):
        gradbridge.densify({"table": gradient()})
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"table.*out of range"):
        traced({"table": gradient()})


def test_too_large():
    long_row = tf.RaggedTensor.from_row_lengths(tf.ones(100), [100] + [0] * 99)
    for gradient in (slices([0], (2**31 - 1, 2)), tf.SparseTensor([[0, 0]], [1.0], [10**6] * 2), long_row):
        with pytest.raises(gradbridge.DensifyError, match=r"'table'.*bytes"):
            gradbridge.densify({"table": gradient}, max_bytes=10_000)


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float16, tf.complex64])
def test_dtypes_are_kept(dtype):
    dense = gradbridge.densify(slices([1, 1], dtype=dtype), to="numpy")
    assert dense.dtype == dtype.as_numpy_dtype and dense[1, 0] == 2


def test_clipping_uses_the_true_norm():
    repeated = slices([0, 0, 0, 1])
    assert float(tf.linalg.global_norm([repeated])) == pytest.approx(np.sqrt(8))
    assert float(tf.clip_by_global_norm(gradbridge.densify([repeated]), 1.0)[1]) == pytest.approx(np.sqrt(20))


@both_modes
def test_training_through_value_and_grad(wrap):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(5, 3, name="table"), keras.layers.BatchNormalization(momentum=0.0)]
    model = keras.Sequential([keras.Input((), dtype="int32"), *layers, keras.layers.Dense(1)])
    optimizer, calls = keras.optimizers.Adam(0.05), tf.Variable(0, trainable=False)

    def loss(model, tokens):
        calls.assign_add(1)
        return {"fit": tf.reduce_mean((model(tokens, training=True)[:, 0] - [1, 1, -1]) ** 2)}, tokens

    @wrap
    def step(tokens):
        (value, _), gradients = gradbridge.value_and_grad(loss, model, tokens, has_aux=True)
        assert list(gradients) == [name_of(weight) for weight in model.trainable_weights]
        assert all(isinstance(gradient, tf.Tensor) for gradient in gradients.values())
        optimizer.apply_gradients(gradients.pairs())
        return value

    values = [float(step(tf.constant([1, 1, 3]))) for _ in range(25)]
    assert values[-1] < 0.2 * values[0] and int(calls) == 25


@both_modes
def test_missing_gradients(wrap):
    params = {"live": tf.Variable(1.0), "cut": tf.Variable(1.0)}

    def loss(p, x):
        if x > 0:
            x = 2 * x
        return x * p["live"] * tf.stop_gradient(p["cut"])

    def gradient(missing):
        return wrap(lambda x: gradbridge.value_and_grad(loss, params, x, missing=missing)[1]["cut"])(
            tf.constant(2.0)
        )

    assert gradient("none") is None and gradient("zeros") == 0
    with pytest.raises(Exception, match=r"error\[stop_gradient\](.|\n)*tf.stop_gradient\(p"):
        gradient("raise")
