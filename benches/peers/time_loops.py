"""Long loops over tiny f64 tensors, in JAX. This file is their definition."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from timing import Step, arguments, report

Pair = tuple[Array, Array]


def calling(function: Callable, *args: Array) -> Step:
    function = jax.jit(function)
    return lambda: jax.block_until_ready(function(*args))


def leapfrog() -> Step:
    """10,000 steps of Hamiltonian dynamics on the non-centred eight schools model."""
    effects, errors = jnp.array([28.0, 8, -3, 7, -1, 1, 18, 12]), jnp.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def log_density(q: Array) -> Array:
        mean, spread, z = q[0], jnp.exp(q[1]), q[2:]
        prior = -0.5 * (mean / 5) ** 2 - jnp.log1p((spread / 5) ** 2) + q[1] - 0.5 * (z * z).sum()
        return prior - 0.5 * (((effects - mean - spread * z) / errors) ** 2).sum()

    def step(state: Pair, _: None) -> tuple[Pair, None]:
        momentum = state[1] + 0.01 * jax.grad(log_density)(state[0])
        return (state[0] + 0.01 * momentum, momentum), None

    return calling(lambda q, p: lax.scan(step, (q, p), length=10_000)[0], jnp.linspace(-1, 1, 10), jnp.ones(10))


def kalman() -> Step:
    """The gradient of a filter's likelihood over 1,000 observations, for its three log variances."""
    move, see = jnp.array([[1.0, 1], [0, 1]]), jnp.array([1.0, 0])

    def loss(logs: Array, observations: Array) -> Array:
        def step(state: Pair, y: Array) -> tuple[Pair, Array]:
            mean, spread = move @ state[0], move @ state[1] @ move.T + jnp.diag(jnp.exp(logs[:2]))
            seen = spread @ see
            variance, error = see @ seen + jnp.exp(logs[2]), y - see @ mean
            gain = seen / variance
            return (mean + gain * error, spread - gain[:, None] * seen), error * error / variance + jnp.log(variance)

        return lax.scan(step, (jnp.zeros(2), jnp.eye(2)), observations)[1].sum()

    return calling(jax.grad(loss), jnp.array([-1.0, -2, 0]), jnp.sin(jnp.arange(1000.0)))


def predator() -> Step:
    """The gradient of a fit to Lotka-Volterra's equations, through 1,000 classical Runge-Kutta steps."""

    def loss(rates: Array) -> Array:
        def slope(y: Array) -> Array:
            return jnp.stack([y[0] * (rates[0] - rates[1] * y[1]), y[1] * (rates[3] * y[0] - rates[2])])

        def step(y: Array, _: None) -> Pair:
            k1 = slope(y)
            k2 = slope(y + 0.005 * k1)
            k3 = slope(y + 0.005 * k2)
            y = y + 0.01 / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + 0.01 * k3))
            return y, ((y - 2) ** 2).sum()

        return lax.scan(step, jnp.ones(2), length=1000)[1].mean()

    return calling(jax.grad(loss), jnp.array([1.3, 0.9, 2.8, 1.1]))


def kepler() -> Step:
    """For each of 10,000 angles, the derivative of the root that Newton's method finds in a `while` loop."""

    def anomaly(mean: Array) -> Array:
        def miss(e: Array) -> Array:
            return e - 0.5 * jnp.sin(e) - mean

        return lax.while_loop(lambda e: abs(miss(e)) > 1e-12, lambda e: e - miss(e) / (1 - 0.5 * jnp.cos(e)), mean)

    return calling(jax.vmap(jax.jacfwd(anomaly)), jnp.linspace(-2, 2, 10_000))


WORKLOADS = [leapfrog, kalman, predator, kepler]

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    report("jax-jit", WORKLOADS, arguments())
