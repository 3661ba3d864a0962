"""A neural ODE in Diffrax, with an adaptive solver, differentiated by checkpointing or by the adjoint."""

# kind: stop_gradient
# variants: checkpoint backsolve
# names: encoder.weight field.layers.0.weight
import sys

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optax

ADJOINTS = {"checkpoint": diffrax.RecursiveCheckpointAdjoint, "backsolve": diffrax.BacksolveAdjoint}
times = jnp.linspace(0.0, 1.0, 4)
starts = jax.random.normal(jax.random.key(0), (3, 2))


def velocity(time, state, field):
    push = field(state)
    if "cut" in sys.argv:
        push = jax.lax.stop_gradient(push)  # culprit
    return push - 0.1 * state


class NeuralOde(eqx.Module):
    encoder: eqx.nn.Linear
    field: eqx.nn.MLP

    def __call__(self, observed):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(velocity),
            diffrax.Heun(),
            t0=times[0],
            t1=times[-1],
            dt0=0.1,
            y0=self.encoder(observed),
            args=self.field,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=1e-2, atol=1e-3),
            adjoint=ADJOINTS[sys.argv[1]](),
            max_steps=64,
        ).ys


def error(model):
    return jnp.mean((jax.vmap(model)(starts) - starts[:, None] * jnp.exp(-times)[:, None]) ** 2)


@eqx.filter_jit
def step(model, state):
    loss, grads = eqx.filter_value_and_grad(error)(model)
    updates, state = optimizer.update(grads, state)
    return eqx.apply_updates(model, updates), state, loss


first, second = jax.random.split(jax.random.key(1))
model = NeuralOde(eqx.nn.Linear(2, 2, key=first), eqx.nn.MLP(2, 2, 4, 1, jnp.tanh, key=second))
optimizer = optax.adam(0.01)
state = optimizer.init(eqx.filter(model, eqx.is_inexact_array))
for _ in range(12):
    model, state, loss = step(model, state)
    print(float(loss))
