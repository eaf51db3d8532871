"""Programs that ``jax.jit`` refuses, in the styles that people write: objects, histories, callbacks.

They have no form in PyTorch and none split by hand. `branching_programs.py` says what each gives.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from benchmarks.branching_programs import positive_definite, program


@program("everyday")
def metropolis(_, n=8):
    def log_density(x):
        return -0.5 * jnp.sum(x**2) - 0.1 * jnp.sum(x**4)

    def plain(x):
        key, samples, current = jax.random.key(0), [], log_density(x)
        for _ in range(50):
            key, move, accept = jax.random.split(key, 3)
            proposal = x + 0.3 * jax.random.normal(move, x.shape)
            if jnp.log(jax.random.uniform(accept)) < log_density(proposal) - current:
                x, current = proposal, log_density(proposal)
            samples.append(x)
        return jnp.stack(samples)

    return plain, None, lambda rng: (rng.standard_normal(n),)


@program("everyday")
def perceptron(_, n=8):
    def plain(xs, ys):
        w, mistakes = jnp.zeros(n), 0
        for step, (x, y) in enumerate(zip(xs, ys, strict=True)):
            if y * (w @ x) <= 0:
                w, mistakes = w + y * x / (step + 1), mistakes + 1
        return w, mistakes

    return plain, None, lambda rng: (rng.standard_normal((60, n)), rng.standard_normal(60))


class Richardson:
    def __init__(self, a, b):
        self.a, self.b, self.x, self.steps = a, b, jnp.zeros_like(b), 0

    def residual(self):
        return self.b - self.a @ self.x

    def step(self):
        self.x += 0.3 * self.residual()
        self.steps += 1

    def solve(self):
        while jnp.linalg.norm(self.residual()) > 0.1:
            self.step()
        return self.x


@program("everyday")
def solver_object(_, n=16):
    def data(rng):
        return positive_definite(rng, n), rng.standard_normal(n)

    return lambda a, b: Richardson(a, b).solve(), None, data


@program("everyday")
def clipped_minibatches(_, n=8):
    def clip(gradient):
        size = jnp.linalg.norm(gradient)
        return gradient / size if size > 1 else gradient

    def plain(xs, ys):
        w, history = jnp.zeros(n), {"loss": []}
        for start in range(0, len(xs), 16):
            x, y = xs[start : start + 16], ys[start : start + 16]
            error = x @ w - y
            w = w - 0.05 * (1 + math.cos(math.pi * start / len(xs))) * clip(x.T @ error / 16)
            history["loss"].append(float(error @ error))
        return w, history

    return plain, None, lambda rng: (rng.standard_normal((512, n)), rng.standard_normal(512))


@program("everyday")
def rare_evaluation(_, n=200):
    def plain(w, held_out):
        best = w.sum()
        for step in range(100):
            w = w - 0.01 * jnp.sin(w)
            if step % 50 == 49:
                best = jnp.minimum(best, jnp.tanh(held_out @ held_out * w[0]).mean())
        return w, best

    return plain, None, lambda rng: (rng.standard_normal(8), rng.standard_normal((n, n)))


@program("everyday")
def scipy_minimize(_, n=8):
    def plain(x, y):
        def loss(w):
            return jnp.mean(jnp.logaddexp(0, -y * (x @ w))) + 0.01 * w @ w

        def objective(w):
            value, gradient = jax.value_and_grad(loss)(jnp.asarray(w))
            return float(value), np.asarray(gradient, float)

        start, options = np.zeros(n), {"maxiter": 4}
        return scipy.optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x

    return plain, None, lambda rng: (rng.standard_normal((64, n)), rng.standard_normal(64))


@program("everyday")
def gradient_of_branches(_, n=8):
    def energy(x, a):
        for _ in range(4):
            x = 0.5 * (jnp.tanh(a @ x) + x) - 0.1 * jnp.sin(x)
            if jnp.abs(x).max() > 1:
                x = x / 2
        return jnp.sum(x**2)

    def data(rng):
        return rng.standard_normal(n), rng.standard_normal((n, n))

    return lambda x, a: x - 0.1 * jax.grad(energy)(x, a), None, data


@program("everyday")
def generator_of_iterates(_, n=16):
    def iterates(a, v):
        while True:
            w = a @ v
            v = w / jnp.linalg.norm(w)
            yield v, v @ a @ v

    def plain(a, v):
        for step, (vector, value) in enumerate(iterates(a, v)):
            if value < 0 or step == 20:
                return vector

    return plain, None, lambda rng: (positive_definite(rng, n), rng.standard_normal(n))


@program("everyday")
def numpy_random_search(_, n=8):
    def plain(x):
        rng, best = np.random.default_rng(0), jnp.sum(jnp.cos(3 * x) + x**2)
        for _ in range(40):
            y = x + 0.2 * rng.standard_normal(n)
            if (value := jnp.sum(jnp.cos(3 * y) + y**2)) < best:
                x, best = y, value
        return x

    return plain, None, lambda rng: (rng.standard_normal(n),)


@program("bound")
def already_jitted(_, n=8):
    @jax.jit
    def step(params):
        return [jnp.tanh(w) * 2 + 1 for w in params], params[0].sum()

    def plain(params):
        params, total = step(params)
        return params if total > 0 else params[::-1]

    return plain, None, lambda rng: (list(rng.standard_normal((60, n))),)
