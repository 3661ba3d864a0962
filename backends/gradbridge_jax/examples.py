"""A broken and a fixed program for each kind of finding that can occur in JAX."""

from __future__ import annotations

from textwrap import indent

from gradbridge.plugin import Example

_IMPORTS = "import jax\nimport jax.numpy as jnp\n{}import gradbridge\n\n"
_W = '{"w": jnp.array([0.5, 1.5])}'
_W_AND_B = '{"w": jnp.array([0.5, 1.5]), "b": jnp.array(0.1)}'


def _program(body: str, params: str = _W, imports: str = "", setup: str = "") -> str:
    definition = f"{setup}def loss(params):\n{indent(body, '    ')}\n"
    return f"{_IMPORTS.format(imports)}{definition}\nreport = gradbridge.diagnose(loss, {params})\n"


def _example(broken: str, fixed: str, params: str = _W, imports: str = "") -> Example:
    return Example(_program(broken, params, imports), _program(fixed, params))


def _with_rule(backward: str, options: str = "") -> str:
    setup = (
        "@jax.custom_vjp\ndef double(x):\n    return 2 * x\n\n"
        f"double.defvjp(lambda x: (double(x), None), lambda _, g: ({backward},))\n\n"
    )
    return _program('return double(params["w"]).sum()', _W + options, setup=setup)


def _with_optimizer(wrt: str) -> str:
    return (
        "import optax\nfrom flax import nnx\nimport gradbridge\n\n"
        "model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))\n"
        f"optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt={wrt})\n"
        "x = nnx.Rngs(1).normal((4, 2))\n"
        "report = gradbridge.diagnose(lambda model: model(x).mean(), model, optimizer=optimizer)\n"
    )


_RUN = """\
import jax
import optax
import gradbridge

w, v = 0.3 * jax.random.normal(jax.random.key(0), (2, 4, 16))
x = jax.random.uniform(jax.random.key(1), (32, 4), minval=-1)
params = {{"w": w, "v": v}}

def loss(params):
    hidden = {hidden}
    return ((hidden + x @ params["v"] - 1) ** 2).mean()

with gradbridge.watch() as watcher:
    optimizer = optax.sgd({rate})
    state = optimizer.init(params)
    for _ in range(20):
        updates, state = optimizer.update(jax.grad(loss)(params), state)
        {kept}optax.apply_updates(params, updates)
(report,) = watcher.reports
"""
_LAYER = 'x @ params["w"]'
_DEEP = _LAYER + "\n    for _ in range(12):\n        hidden = {}jax.nn.tanh(hidden) / 4"


def _run(hidden: str = _LAYER, rate: float = 0.1, kept: str = "params = ") -> str:
    return _RUN.format(hidden=hidden, rate=rate, kept=kept)


_SUM = 'return (params["w"] ** 2).sum()'
_SCALED = "return sum(leaf.sum() ** 2 for leaf in jax.tree.leaves(params))"

EXAMPLES = {
    "stop_gradient": _example('return (jax.lax.stop_gradient(params["w"]) ** 2).sum()', _SUM),
    "non_differentiable": _example(
        'return (jnp.argmax(params["w"]) - 0.2) ** 2',
        'return (jax.nn.softmax(params["w"]) @ jnp.arange(2) - 0.2) ** 2',
    ),
    "left_framework": _example(
        'return jnp.sum(np.log(params["w"]))',
        'return jnp.sum(jnp.log(params["w"]))',
        imports="import numpy as np\n",
    ),
    "state_write": Example(
        _program(
            'buffer[...] = 2 * params["w"]\nreturn buffer[...].sum()',
            setup="buffer = jax.new_ref(jnp.zeros(2))\n\n",
        ),
        _program(
            'buffer = jax.new_ref(jnp.zeros(2))\nbuffer[...] = 2 * params["w"]\nreturn buffer[...].sum()'
        ),
    ),
    "no_gradient_rule": _example(
        'return jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: 2 * x, params["w"]).sum()',
        'return jax.lax.fori_loop(0, 3, lambda _, x: 2 * x, params["w"]).sum()',
    ),
    "never_read": _example(_SUM, 'return ((params["w"] + params["b"]) ** 2).sum()', _W_AND_B),
    "discarded": _example(
        f'penalty = params["b"] ** 2\n{_SUM}', f'penalty = params["b"] ** 2\n{_SUM} + penalty', _W_AND_B
    ),
    "not_trainable": Example(
        _program(_SCALED, '{"params": jnp.ones(2), "batch_stats": jnp.ones(2)}'),
        _program(_SCALED, '{"params": jnp.ones(2)}'),
    ),
    "integer_dtype": Example(
        _program(_SUM, '{"w": jnp.array([1, 2])}'), _program(_SUM, '{"w": jnp.array([1.0, 2.0])}')
    ),
    "zeroed": _example(
        'return jax.nn.relu(params["w"] - 5).sum()', 'return jax.nn.leaky_relu(params["w"] - 5).sum()'
    ),
    "forward": _example(
        'return (jnp.log(params["w"] - 1) ** 2).sum()',
        'return (jnp.log(jax.nn.softplus(params["w"] - 1)) ** 2).sum()',
    ),
    "backward": _example(
        'return jnp.sqrt(params["w"] - 0.5).sum()', 'return jnp.sqrt(params["w"] - 0.5 + 1e-6).sum()'
    ),
    "backward_failed": Example(_with_rule("2 * g.sum()"), _with_rule("2 * g")),
    "wrong_gradient": Example(_with_rule("g", ", verify=True"), _with_rule("2 * g", ", verify=True")),
    "dead_term": _example(
        f'{_SUM} + (params["w"] > 1).mean()', f'{_SUM} + jax.nn.sigmoid(10 * (params["w"] - 1)).mean()'
    ),
    "partial_cut": _example('return (params["w"] * jax.lax.stop_gradient(params["w"])).sum()', _SUM),
    "nonfinite_loss": _example(f"{_SUM} + jnp.log(jnp.zeros(()))", f"{_SUM} + jnp.log(jnp.zeros(()) + 1e-6)"),
    "not_in_optimizer": Example(_with_optimizer('nnx.PathContains("kernel")'), _with_optimizer("nnx.Param")),
    "vanishing": Example(_run(_DEEP.format("")), _run(_DEEP.format("hidden + "))),
    "exploding": Example(_run(rate=100), _run()),
    "dead_units": Example(_run(f"jax.nn.relu({_LAYER} - 0.95)"), _run(f"jax.nn.relu({_LAYER})")),
    "not_updated": Example(_run(kept=""), _run()),
}
