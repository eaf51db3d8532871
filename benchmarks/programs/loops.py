"""Sequential programs: 500 small steps that write into a buffer. A step has 1/4,000 of the element count."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.programs import Program, integers, normal, side

_STEPS = 500


def _width(elements):
    return max(4, elements // 4000)


def ring_buffer(elements):
    def run(buffer, inputs):
        return lax.fori_loop(
            0, _STEPS, lambda i, b: b.at[i % 50].set(inputs[i] + b[(i - 1) % 50] / 2), buffer
        )

    return Program(run, (normal(50, _width(elements)), normal(_STEPS, _width(elements))))


def knapsack(elements):
    width = _width(elements)

    def run(values, weights):
        def step(i, table):
            taken = jnp.where(jnp.arange(width) >= weights[i], jnp.roll(table[i], weights[i]) + values[i], 0)
            return table.at[i + 1].set(jnp.maximum(table[i], taken))

        return lax.fori_loop(0, _STEPS, step, jnp.zeros((_STEPS + 1, width)))

    return Program(run, (normal(_STEPS), integers(0, width, _STEPS)))


def forward_filter(elements):
    states = side(_width(elements), 2)

    def run(transitions, evidence):
        def step(belief, log_likelihood):
            belief = (belief @ transitions) * jnp.exp(log_likelihood - log_likelihood.max())
            return belief / belief.sum(), (belief, jnp.log(belief.sum()))

        return lax.scan(step, jnp.ones(states), evidence)

    return Program(run, (jnp.abs(normal(states, states)), normal(_STEPS, states)))


def shortest_paths(elements):
    nodes = side(_width(elements), 2)

    def step(i, distances):
        return (
            jnp.minimum(distances, distances[:, i % nodes, None] + distances[i % nodes])
            .at[i % nodes, 0]
            .set(1)
        )

    return Program(lambda d: lax.fori_loop(0, _STEPS, step, d), (jnp.abs(normal(nodes, nodes)),))


def metropolis(elements):
    def run(start):
        def step(x, key):
            move, accept = jax.random.split(key)
            proposal = x + 0.1 * jax.random.normal(move, x.shape)
            x = jnp.where(jnp.log(jax.random.uniform(accept)) < (x**2 - proposal**2).sum() / 2, proposal, x)
            return x, x

        return lax.scan(step, start, jax.random.split(jax.random.key(0), _STEPS))[1]

    return Program(run, (normal(_width(elements)),))


def q_learning(elements):
    def learn(table, moves):
        def step(table, move):
            state, action = move // 4, move % 4
            target = 1.0 + 0.9 * table[(state + action) % 16].max()
            return table.at[state, action].add(0.1 * (target - table[state, action])), None

        return lax.scan(step, table, moves)[0]

    agents = _width(elements) // 4
    return Program(jax.vmap(learn), (normal(agents, 16, 4), integers(0, 64, agents, _STEPS)))


def spiking_neurons(elements):
    width = _width(elements)

    def run(currents, targets):
        def step(voltage, current):
            spikes = voltage > 1
            voltage = jnp.where(spikes, 0, 0.9 * voltage + current).at[targets].add(0.125 * spikes)
            return voltage, spikes.sum()

        return lax.scan(step, jnp.zeros(width), currents)[0]

    return Program(run, (jnp.round(4 * normal(_STEPS, width)) / 8, integers(0, width, width)))


def heat_rod(elements):
    def step(u, _):
        u = u.at[1:-1].add(0.2 * (u[2:] - 2 * u[1:-1] + u[:-2]))
        return u.at[0].set(u[1]).at[-1].set(0.0), u[0]

    return Program(lambda u: lax.scan(step, u, length=_STEPS), (normal(_width(elements)),))


def time_warping(elements):
    def run(first, second):
        def step(diagonals, i):
            older, old = diagonals
            best = jnp.minimum(older[:-1], jnp.minimum(old[:-1], old[1:]))
            new = old.at[1:].set(best + jnp.abs(first - second[i]))
            return (old, new), new[-1]

        start = jnp.zeros(len(first) + 1)
        return lax.scan(step, (start, start), jnp.arange(_STEPS))[1]

    return Program(run, (normal(_width(elements)), normal(_STEPS)))


def farthest_points(elements):
    def run(points):
        def step(i, state):
            chosen, nearest = state
            pick = nearest.argmax()
            return chosen.at[i].set(points[pick]), jnp.minimum(
                nearest, ((points - points[pick]) ** 2).sum(-1)
            )

        return lax.fori_loop(0, _STEPS, step, (jnp.zeros((_STEPS, 3)), jnp.full(len(points), 1e9)))[0]

    return Program(run, (normal(_width(elements), 3),))


def tridiagonal_systems(elements):
    """Thomas's algorithm, on 128 unknowns in each system."""
    unknowns = 128

    def solve(lower, diagonal, upper, right):
        def eliminate(i, state):
            ratios, sides = state
            pivot = diagonal[i] - lower[i] * ratios[i - 1]
            side = (right[i] - lower[i] * sides[i - 1]) / pivot
            return ratios.at[i].set(upper[i] / pivot), sides.at[i].set(side)

        def substitute(i, x):
            return x.at[-2 - i].add(-ratios[-2 - i] * x[-1 - i])

        ratios, sides = lax.fori_loop(0, unknowns, eliminate, (jnp.zeros(unknowns), jnp.zeros(unknowns)))
        return lax.fori_loop(0, unknowns - 1, substitute, sides)

    lower, diagonal, upper, right = normal(4, max(2, elements // unknowns), unknowns)
    return Program(jax.vmap(solve), (lower, diagonal + 20, upper, right))


def lorenz_ensemble(elements):
    def slope(y):
        x, y, z = y
        return jnp.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    def step(y, _):
        y += 1e-3 * slope(y + 5e-4 * slope(y))
        return y, y

    return Program(
        jax.vmap(lambda y: lax.scan(step, y, length=_STEPS)[1]), (normal(8 * _width(elements), 3),)
    )
