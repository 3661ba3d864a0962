import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradbridge

X = jnp.linspace(-1.0, 1.0, 12).reshape(4, 3)


def start():
    return {"dense": {"w": jnp.array([0.5, 1.5, 2.5])}, "b": jnp.array(0.1), "count": jnp.array(3)}


def healthy(p, x):
    return jnp.mean((x @ p["dense"]["w"] + p["b"] - 1) ** 2)


def cut(p, x):
    return jnp.mean((x @ jnp.round(p["dense"]["w"]) + p["b"] - 1) ** 2)


def dead(p, x):
    return jnp.mean((x @ jax.nn.relu(-p["dense"]["w"]) + p["b"] - 1) ** 2)


both_ways = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


@both_ways
def test_it_trains_with_optax(wrap):
    optimizer, params = optax.adam(0.2), start()

    @wrap
    def step(params, state):
        value, grads = gradbridge.value_and_grad(healthy, params, X)
        updates, state = optimizer.update(grads.tree(), state)
        return value, optax.apply_updates(params, updates), state

    state, values = optimizer.init(params), []
    for _ in range(10):
        value, params, state = step(params, state)
        values.append(value)
    assert values[-1] < values[0] / 2 and params["count"] == 3


@both_ways
def test_named_gradients_are_a_pytree(wrap):
    _, grads = wrap(lambda p: gradbridge.value_and_grad(healthy, p, X))(start())
    halved = jax.tree.map(lambda gradient: gradient / 2, grads)
    assert isinstance(halved, gradbridge.NamedGradients) and list(halved) == ["b", "dense.w"]
    real = jax.grad(healthy, allow_int=True)(start(), X)
    np.testing.assert_allclose(2 * halved.tree()["dense"]["w"], real["dense"]["w"], rtol=1e-6)
    again = gradbridge.value_and_grad(healthy, start(), X)[1]
    assert jax.tree.structure(again) == jax.tree.structure(grads)


@both_ways
def test_missing_gradients(wrap):
    def call(loss, missing):
        return wrap(lambda p: gradbridge.value_and_grad(loss, p, X, missing=missing)[1])(start())["dense.w"]

    with pytest.raises(gradbridge.GradientError, match=r"jnp\.round"):
        call(cut, "raise")
    assert call(cut, "none") is None
    assert call(cut, "zeros").tolist() == call(dead, "raise").tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "construct", [np.log, lambda w: jax.lax.while_loop(lambda v: v.sum() < 9, lambda v: 2 * v, w)]
)
def test_the_diagnosis_comes_with_an_error_of_jax(construct):
    with pytest.raises(gradbridge.GradientError) as caught:
        gradbridge.value_and_grad(lambda w: construct(w).sum(), jnp.ones(3))
    assert caught.value.report["param"].status == "blocked" and caught.value.__cause__ is not None


def test_a_healthy_step_runs_the_loss_once_and_a_dead_unit_is_traced_once(monkeypatch):
    monkeypatch.setattr("gradbridge.gradients.training._connected", {})
    calls = []

    def counted(loss):
        calls.clear()
        for _ in range(3):
            gradbridge.value_and_grad(lambda p: (calls.append(1), loss(p, X))[1], start())
        return len(calls)

    assert (counted(healthy), counted(dead)) == (3, 4)


def test_terms_and_aux():
    def loss(p):
        return {"fit": healthy(p, X), "decay": p["b"] ** 2}, {"note": "text", "b": p["b"]}

    (value, aux), _ = gradbridge.value_and_grad(loss, start(), has_aux=True)
    assert np.isclose(value, healthy(start(), X) + 0.01) and aux == {"note": "text", "b": start()["b"]}


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_nnx_trains_as_it_does_natively(wrap):
    def loss(model):
        return jnp.mean((model(X) - 1) ** 2)

    def trained(differentiate):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.3, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        step = wrap(lambda model, optimizer: optimizer.update(model, differentiate(model)) and None)
        step(model, optimizer)
        step(model, optimizer)
        return jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))

    ours = trained(lambda model: gradbridge.value_and_grad(loss, model)[1].tree())
    for found, expected in zip(ours, trained(nnx.grad(loss)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_equinox_gets_the_tree_of_filter_grad():
    def loss(model):
        return jnp.mean(jax.vmap(model)(X) ** 2)

    model = eqx.nn.MLP(3, 1, 4, 1, activation=jnp.tanh, key=jax.random.key(0))
    tree = eqx.filter_jit(gradbridge.value_and_grad)(loss, model)[1].tree()
    assert eqx.tree_equal(tree, eqx.filter_jit(eqx.filter_grad(loss))(model), rtol=1e-6)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jitted loss"])
def test_two_models_of_one_type_are_judged_apart(wrap):
    @jax.tree_util.register_static
    class Silence:
        def __init__(self, function):
            self.function = function

    loss = wrap(lambda p: p["silence"].function(p["w"]).sum())
    for function, is_cut in [(jax.nn.relu, False), (jnp.round, True), (jax.nn.relu, False)]:
        model = {"w": -jnp.ones(2), "silence": Silence(function)}
        assert (gradbridge.value_and_grad(loss, model, missing="none")[1]["w"] is None) == is_cut


@both_ways
def test_a_loss_scale_saves_a_half_precision_gradient(wrap):
    def loss(w):
        return (w.astype("float16") * 2.0**-14).astype("float32").sum() * 2.0**-14

    def gradient(scale):
        value, grads = wrap(lambda w, scale: gradbridge.value_and_grad(loss, w, scale=scale))(
            jnp.ones(()), scale
        )
        assert value == 2.0**-28
        return grads.tree() / scale

    assert (gradient(1.0), gradient(2.0**15)) == (0, 2.0**-28)
