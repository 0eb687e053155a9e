"""The overview of a plain JAX model, one of whose layers is spoiled in the middle of the run.

python examples/jax_overview.py
"""

import jax
import jax.numpy as jnp

from lbsummary import Summary

LAYERS, WIDTH = 12, 32


def loss_and_outputs(weights: dict, x: jax.Array) -> tuple[jax.Array, dict]:
    target, outputs = jnp.sin(x), {}
    for name in (f"Dense_{number}" for number in range(LAYERS)):
        outputs[name] = jax.nn.gelu(x @ weights[name])
        x += outputs[name] / LAYERS
    return jnp.mean((x - target) ** 2), outputs


keys = jax.random.split(jax.random.key(0), 1000)
weights = {f"Dense_{n}": jax.random.normal(keys[-n - 1], (WIDTH, WIDTH)) / WIDTH**0.5 for n in range(LAYERS)}
passes = jax.jit(jax.value_and_grad(loss_and_outputs, has_aux=True))

with Summary("runs/jax", overview=True, flush_secs=10) as summary:
    for step in range(60):
        if step == 40:
            weights["Dense_7"] *= 1000
        with summary.timer("seconds/passes", step):  # JAX returns before the work is done, so wait for it here.
            (loss, outputs), gradients = jax.block_until_ready(
                passes(weights, jax.random.normal(keys[step], (64, WIDTH)))
            )
        summary.reduce_mean("loss", loss, step)
        for tag, tree in (("weights", weights), ("activations", outputs), ("gradients", gradients)):
            summary.reduce_tree(tag, tree, step)
        gradients = jax.tree.map(lambda gradient: gradient.clip(-0.1, 0.1), gradients)
        weights = jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, weights, gradients)
