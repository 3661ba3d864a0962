import pickle

import numpy as np
import pytest
import tensorflow as tf

import gradbridge

keras = tf.keras
X = tf.reshape(tf.linspace(-1.0, 1.0, 8), (4, 2))
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])


def network(dtype=None):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(3, dtype=dtype, name="a"), keras.layers.Dense(1, dtype=dtype, name="b")]
    return keras.Sequential([keras.Input((2,)), *layers], name="net")


def loss(model):
    return tf.reduce_mean((tf.cast(model(X), tf.float32) - 1) ** 2)


def test_the_result_survives_tree_maps_and_a_function():
    model = network()

    def gradients():
        return gradbridge.value_and_grad(lambda p: loss(p["model"]), {"model": model})[1]

    maps = [tf.nest.map_structure, *([keras.tree.map_structure] if hasattr(keras, "tree") else [])]
    results = [each(lambda a, b: 2 * a - b, gradients(), gradients()) for each in maps]
    for result in (*results, tf.function(gradients)(), gradbridge.clip_by_global_norm(gradients(), 1e9)[0]):
        assert [id(variable) for _, variable in result.pairs()] == list(map(id, model.trainable_variables))
        np.testing.assert_allclose(result.tree()["model"][0], gradients().pairs()[0][0], rtol=1e-5)
    assert {type(name) for name in pickle.loads(pickle.dumps(list(gradients())))} == {str}


def test_a_function_that_takes_gradients_updates_the_model_that_they_belong_to():
    @tf.function
    def descend(grads):
        for gradient, variable in grads.pairs():
            variable.assign_sub(gradient)

    first, second = ({"w": tf.Variable(1.0)} for _ in range(2))
    for params in (first, second, second):
        descend(gradbridge.value_and_grad(lambda p: 2 * p["w"], params)[1])
    assert (first["w"].numpy(), second["w"].numpy()) == (-1, -3)
    assert descend.experimental_get_tracing_count() == 2


@pytest.mark.skipif(not hasattr(keras, "ops"), reason="Keras 2 unscales by a call of its own")
@both_ways
def test_a_loss_scale_optimizer_takes_steps_of_full_size(wrap):
    def trained(model, optimizer):
        optimizer.build(model.trainable_variables)

        @wrap
        def step():
            value, grads = gradbridge.value_and_grad(loss, model, scale=optimizer.scale_loss)
            optimizer.apply_gradients(grads.pairs())
            return value

        return [float(step()) for _ in range(3)]

    scaling = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.05), initial_scale=1024.0)
    full = trained(network(), keras.optimizers.SGD(0.05))
    np.testing.assert_allclose(trained(network("mixed_float16"), scaling), full, rtol=1e-2)
    assert full[-1] < 0.7 * full[0]


@pytest.mark.parametrize("holder", [keras.layers.Layer, tf.Module])
def test_tracked_containers(holder):
    rows = tf.IndexedSlices(tf.ones((2, 1)), tf.constant([1, 1]), tf.constant([2, 1]))
    owner = holder()
    owner.grads = {"list": [rows, None], "tuple": (rows,), "dict": {"w": rows}}
    for dense in (gradbridge.densify(owner.grads), gradbridge.densify(gradbridge.coalesce(owner.grads))):
        for each in (dense["list"][0], dense["tuple"][0], dense["dict"]["w"]):
            assert each.numpy().tolist() == [[0], [2]]
    assert owner.grads["list"][0] is rows and owner.grads["dict"]["w"] is rows


def test_a_dtype_that_cannot_be_densified():
    words = tf.IndexedSlices(tf.constant(["a"]), tf.constant([0]), tf.constant([2]))
    with pytest.raises(gradbridge.DensifyError, match=r"'w'.*string"):
        gradbridge.densify({"w": words})
