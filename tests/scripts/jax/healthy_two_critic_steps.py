"""A Wasserstein GAN in NNX: two critic updates and one generator update in one jitted step."""

import jax
import optax
from flax import nnx

rngs = nnx.Rngs(0)
generator = nnx.Sequential(nnx.Linear(2, 4, rngs=rngs), nnx.tanh, nnx.Linear(4, 3, rngs=rngs))
critic = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.tanh, nnx.Linear(4, 1, rngs=rngs))
optimizers = [nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param) for model in (generator, critic)]


def distance(critic, generator, real, noise):
    return critic(jax.lax.stop_gradient(generator(noise))).mean() - critic(real).mean()


@nnx.jit
def step(generator, critic, optimizers, real, noise):
    for _ in range(2):
        loss, grads = nnx.value_and_grad(distance)(critic, generator, real, noise)
        optimizers[1].update(critic, grads)
    fooling = nnx.grad(lambda generator, critic: -critic(generator(noise)).mean())
    optimizers[0].update(generator, fooling(generator, critic))
    return loss


for _ in range(50):
    print(float(step(generator, critic, optimizers, rngs.normal((8, 3)) + 1, rngs.normal((8, 2)))))
