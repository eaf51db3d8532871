"""Loops whose trips each touch a small part of a large array, which XLA would copy or pass over whole."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.programs import Program, integers, normal, side

_TRIPS = 200


def stack_machine(n):
    def step(state, instruction):
        memory, value = state
        code, address = instruction
        branches = [
            lambda: (memory, memory[address]),
            lambda: (memory.at[address].set(value), value),
            lambda: (memory.at[address].add(1.0), value),
        ]
        return lax.switch(code % 3, branches), None

    return Program(
        lambda memory, program: lax.scan(step, (memory, 0.0), program)[0],
        (normal(n), integers(0, n, _TRIPS, 2)),
    )


def hash_table(n):
    def count(table, key):
        keys, counts = table
        slot = lax.while_loop(
            lambda i: (keys[i] != -1) & (keys[i] != key), lambda i: (i + 1) % n, key * 31 % n
        )
        branches = lambda: (keys, counts.at[slot].add(1)), lambda: (keys.at[slot].set(key), counts)
        return lax.cond(keys[slot] == key, *branches), None

    empty = jnp.full(n, -1), jnp.zeros(n, int)
    return Program(lambda table, keys: lax.scan(count, table, keys)[0], (empty, integers(0, n // 2, _TRIPS)))


def local_proposals(n):
    def energy(x, i):
        return x[i] * (x[i - 1] + x[i + 1])

    def step(x, move):
        i, change = move
        tried = x.at[i].add(change)
        return lax.cond(energy(tried, i) < energy(x, i), lambda: tried, lambda: x), None

    moves = integers(0, n, _TRIPS), normal(_TRIPS)
    return Program(lambda x, moves: lax.scan(step, x, moves)[0], (normal(n), moves))


def rows_by_mask(n):
    rows = max(2, n // 64)

    def step(i, x):
        return jnp.where((jnp.arange(rows) == i)[:, None], jnp.tanh(x[i - 1]), x)

    return Program(lambda x: lax.fori_loop(0, _TRIPS, step, x), (normal(rows, 64),))


def memory_network_gradient(n):
    def loss(weights, inputs, slots):
        def step(memory, event):
            state = jnp.tanh(memory[event[1]] @ weights + event[0])
            return memory.at[event[1]].set(state), (state**2).sum()

        return lax.scan(step, jnp.zeros((max(1, n // 32), 32)), (inputs, slots))[1].sum()

    return Program(
        jax.grad(loss), (0.1 * normal(32, 32), normal(25, 8, 32), integers(0, max(1, n // 32), 25, 8))
    )


def decoder_over_layers(n):
    length = max(8, n // 256)

    def decode(cache, weights, x):
        def token(t, state):
            def layer(x, own):
                keys = own[0].at[t].set(x @ own[1])
                return jnp.tanh(
                    jax.nn.softmax(jnp.where(jnp.arange(length) <= t, keys @ x, -1e9)) @ keys
                ), keys

            return lax.scan(layer, state[0], (state[1], weights))

        return lax.fori_loop(0, 8, token, (x, cache))

    return Program(decode, (normal(4, length, 64), 0.1 * normal(4, 64, 64), normal(64)))


def time_levels(n):
    edge = side(n / 3, 2)

    def step(t, u):
        now, inner = t % 3, (slice(1, -1),) * 2
        around = u[now, 2:, 1:-1] + u[now, :-2, 1:-1] + u[now, 1:-1, 2:] + u[now, 1:-1, :-2]
        return u.at[(t + 1) % 3, *inner].set(1.6 * u[now, *inner] - u[(t - 1) % 3, *inner] + 0.1 * around)

    return Program(lambda u: lax.fori_loop(0, 20, step, u), (normal(3, edge, edge),))
