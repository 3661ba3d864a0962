import keras
import numpy as np
import pytest
import tensorflow as tf

import gradbridge
from tests.forms import (
    SHAPE,
    check_form,
    check_huge_table,
    check_limit,
    check_many_repeats,
    check_numbers_as_limits,
    check_overflowing_repeats,
    check_tuples,
    tools,
)

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])


def dense(entries):
    return tf.constant(entries.dense())


def table(rows, values, shape):
    return tf.IndexedSlices(tf.constant(values), tf.constant(rows), tf.constant(shape, tf.int64))


def slices(entries):
    return table(*entries, SHAPE)


def elements(entries):
    *indices, values = entries.elements()
    return tf.SparseTensor(np.stack(indices, 1), values, SHAPE)


def ragged(entries):
    return tf.RaggedTensor.from_row_lengths(entries.dense().ravel(), [SHAPE[1]] * SHAPE[0])


@both_ways
@pytest.mark.parametrize("make", [dense, slices, elements, ragged])
def test_every_form(make, wrap):
    stored = (lambda gradient: gradient.values) if make in (slices, elements) else None
    check_form(make, run=wrap(tools), stored=stored)


@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64"])
def test_other_dtypes(dtype):
    check_form(slices, dtype=dtype)


@both_ways
@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
@pytest.mark.parametrize("make", [slices, elements])
def test_half_precision_repeats_are_summed_in_single_precision(make, dtype, wrap):
    def narrow(entries):
        return make(entries._replace(values=entries.values.astype(dtype.as_numpy_dtype)))

    check_many_repeats(narrow, wrap(tools))


@both_ways
@pytest.mark.parametrize("dtype", [tf.float64, tf.float16, tf.bfloat16])
def test_a_tensor_as_the_limit(dtype, wrap):
    check_limit(tf.constant, lambda number: tf.constant(number, dtype), wrap(gradbridge.clip_by_global_norm))


@pytest.mark.parametrize("variable", [tf.Variable, keras.Variable])
def test_variables_as_limits_and_in_tuples(variable):
    check_limit(tf.constant, variable)
    check_tuples(variable, tf.constant)


def test_numbers_as_limits():
    check_numbers_as_limits(tf.constant)


def test_an_accumulator_is_paired_with_its_variable():
    frozen = tf.Variable([3.0], trainable=False)
    for accumulator, weight in [(frozen, tf.Variable([4.0])), (tf.Variable([3.0]), keras.Variable([4.0]))]:
        ((_, same),), norm = gradbridge.clip_by_global_norm([(accumulator, weight)], 1.0)
        assert norm == 3 and same is weight
    assert gradbridge.global_norm((frozen, tf.Variable([4.0, 0.0]))) == 5
    assert all(type(each) is np.ndarray for each in gradbridge.densify((frozen, frozen), to="numpy"))


@both_ways
def test_a_table_is_never_made_dense(wrap):
    check_huge_table(table, wrap(tools))


@both_ways
def test_repeats_that_overflow(wrap):
    check_overflowing_repeats(slices, wrap(tools))


def test_under_xla():
    weights = tf.Variable(tf.ones((4, 1)))

    @tf.function(jit_compile=True)
    def step(rows):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(weights, rows))
        grads = tape.gradient(loss, [weights])
        clipped, norm = gradbridge.clip_by_global_norm(grads, 2.5)
        return gradbridge.densify(clipped[0]), norm, gradbridge.all_finite(grads)

    clipped, norm, is_finite = step(tf.constant([0, 0, 0, 2, 2, 2, 2]))
    assert (clipped.numpy().ravel().tolist(), norm, is_finite) == ([1.5, 0, 2, 0], 5, True)


def test_nested_slices_without_a_shape_and_pairs():
    inner = tf.IndexedSlices(tf.ones((3, 1)), tf.constant([0, 1, 1]))
    variable = tf.Variable([99.0])
    grads = [
        (tf.IndexedSlices(inner, tf.constant([6, 6])), variable),
        (tf.constant([4.0], tf.float64), variable),
    ]
    ((clipped, same), (double, _)), norm = gradbridge.clip_by_global_norm(grads, 2.5)
    assert (clipped.values.numpy().tolist(), clipped.indices.numpy().tolist()) == ([[1.5]], [6])
    assert norm == 5 and same is variable and double.numpy().tolist() == [2]


def test_values_that_are_not_reduced_give_one_result_for_each_replica():
    strategy = tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU"))

    def gradient():
        number = tf.distribute.get_replica_context().replica_id_in_sync_group
        return tf.ones(6) * tf.cast(number + 1, "float32")

    assert strategy.num_replicas_in_sync > 1
    clipped, norms = gradbridge.clip_by_global_norm([strategy.run(gradient)], 1.0)
    np.testing.assert_allclose(norms.values[:2], [6**0.5, 24**0.5], rtol=1e-6)
    np.testing.assert_allclose(gradbridge.global_norm(clipped).values, 1, rtol=1e-6)
    assert all(gradbridge.all_finite(clipped).values)
