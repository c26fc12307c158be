"""The twin of `benches/gpt2.rs` in JAX: one `jit` that donates the weights and the optimizer's state."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from gpt2_common import HEADS, VOCABULARY, WIDTH, arguments, report, token_ids
from jax import Array

Layer = tuple[Array, Array]

ARGS = arguments()
STREAMS = itertools.count()
jax.config.update("jax_platforms", "cuda" if ARGS.device == "cuda" else "cpu")
jax.config.update("jax_default_matmul_precision", "default" if ARGS.precision == "tf32" else "highest")


def matrix(rows: int, columns: int) -> Array:
    with jax.enable_x64():
        phases = jnp.square(jnp.arange(rows * columns, dtype=jnp.float64)) + next(STREAMS)
        return (jnp.sin(phases) * 0.03).astype(jnp.float32).reshape(rows, columns)


def new_dense(outputs: int, inputs: int) -> Layer:
    return matrix(outputs, inputs).T, jnp.zeros(outputs)


def new_norm() -> Layer:
    return jnp.ones(WIDTH), jnp.zeros(WIDTH)


def new_block() -> list[Layer]:
    shapes = (3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)
    return [new_norm(), new_norm(), *itertools.starmap(new_dense, shapes)]


def dense(layer: Layer, x: Array) -> Array:
    return x @ layer[0] + layer[1]


def norm(layer: Layer, x: Array) -> Array:
    return jax.nn.standardize(x, epsilon=1e-5) * layer[0] + layer[1]


def loss_of(weights: Any, tokens: Array, following: Array) -> Array:
    table, positions, blocks, last_norm = weights
    x = table[tokens] + positions
    for norm1, norm2, qkv, out, up, down in blocks:
        q, k, v = jnp.unstack(dense(qkv, norm(norm1, x)).reshape(*tokens.shape, 3, HEADS, -1), axis=2)
        x += dense(out, jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        x += dense(down, jax.nn.gelu(dense(up, norm(norm2, x))))
    logits = norm(last_norm, x) @ table.T
    return (jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, following[..., None], -1)[..., 0]).mean()


@functools.partial(jax.jit, donate_argnums=0)
def update(state: Any, tokens: Array, following: Array) -> tuple[Any, Array]:
    w, m, v, t = state
    loss, g = jax.value_and_grad(loss_of)(w, tokens, following)
    m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, g)
    v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, g)

    def moved(w: Array, m: Array, v: Array) -> Array:
        return w - 1e-4 * (m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8) + 0.01 * w)

    return (jax.tree.map(moved, w, m, v), m, v, t + 1), loss


def main() -> None:
    batch = [jnp.asarray(token_ids(ARGS, shift)).reshape(ARGS.batch, -1) for shift in (0, 1)]
    w = matrix(VOCABULARY, WIDTH), matrix(ARGS.length, WIDTH), [new_block() for _ in range(ARGS.layers)], new_norm()
    state = w, jax.tree.map(jnp.zeros_like, w), jax.tree.map(jnp.zeros_like, w), jnp.ones(())

    def step() -> float:
        nonlocal state
        state, loss = update(state, *batch)
        return float(loss)

    report("jax-jit", step, ARGS)


main()
