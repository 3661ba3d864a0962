"""What to do about a finding, in JAX's words."""

HINTS = {
    "stop_gradient": "remove jax.lax.stop_gradient, or apply it only to the branch that should stay fixed.",
    "non_differentiable": (
        "pass the continuous values on, use jax.nn.softmax or jax.nn.sigmoid, or go straight through: "
        "soft + jax.lax.stop_gradient(hard - soft)."
    ),
    "left_framework": "use jax.numpy for this step, or wrap it in jax.pure_callback with a jax.custom_vjp.",
    "no_gradient_rule": "express it with differentiable operations, or give it a jax.custom_vjp.",
    "never_read": (
        "compute from the function's own first argument, inside the function. JAX does not differentiate "
        "a model or a result that the function closes over."
    ),
    "backward": (
        "keep its input off the singular point: add a small epsilon, or put a jnp.where on the input as "
        "well as on the result."
    ),
    "backward_failed": "check that the custom rule returns one cotangent for each input, in its shape.",
    "not_in_optimizer": "create the optimizer after the model is complete, and check its wrt= filter.",
}
