"""Loops that touch a few elements of a large carry, whose trips must not pass over all of it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_clusterjit as cj
from tests.scatter.generate import pick
from tests.scatter.support import assert_same, awkward, ramp, rules
from tests.seeds import seeds


def machine(rng, length, row=()):
    """A random step on two arrays and a register: reads, writes, branches and inner loops."""

    def statement(depth):
        kind = pick(
            rng,
            [
                "read",
                "write",
                "write",
                "swap",
                "points",
                "marks",
                *["cond", "switch", "try", "loop"][: 4 * depth],
            ],
        )
        target, source, (a, b) = *rng.integers(2, size=2), rng.integers(4, size=2)
        method, mode = pick(rng, ["set", "set", "add", "max", "slice"]), pick(rng, ["drop", "drop", "clip"])
        inner = [
            block(depth - 1, pick(rng, [0, 1, 1, 2]))
            for _ in range(3 * (kind in ("cond", "switch", "try", "loop")))
        ]

        def write(x, index, value):
            if method == "slice" and not jnp.ndim(index):
                return lax.dynamic_update_index_in_dim(x, value, index, 0)
            return getattr(x.at[index], method.replace("slice", "set"))(value, mode=mode)

        def run(state, i):
            *arrays, value = state
            x, y, holds = arrays[target], arrays[source], jnp.ravel(value)[0] > 0
            match kind:
                case "read":
                    value = y[i[a]] - value
                case "write":
                    arrays[target] = write(x, i[a], value + y[i[b]])
                case "swap":
                    arrays[target], value = write(x, i[a], value), x[i[b]]
                case "points":
                    arrays[target] = write(x, i, y[i[::-1]])
                case "marks":
                    mask = jnp.arange(length) == i[a] if b % 2 else jnp.zeros(length, bool).at[i].set(True)
                    arrays[target] = jnp.where(mask.reshape(-1, *[1] * len(row)), value, x)
                case "cond":
                    return lax.cond(holds, *inner[:2], state, i)
                case "switch":
                    return lax.switch(i[a] % 3, inner, state, i)
                case "try":
                    tried = write(x, i[a], value)
                    is_better = jnp.ravel(tried[i[b]] - y[i[a]])[0] > 0
                    arrays[target] = (
                        lax.cond(is_better, lambda: tried, lambda: x)
                        if b % 2
                        else jnp.where(is_better, tried, x)
                    )
                case "loop" if a % 2:
                    return lax.fori_loop(0, 2, lambda n, state: inner[0](state, i + n), state)
                case "loop":
                    return lax.fori_loop(0, i[a] % 3, lambda n, state: inner[0](state, i + n), state)
            return (*arrays, value)

        return run

    def block(depth, count):
        statements = [statement(depth) for _ in range(count)]

        def run(state, i):
            for step in statements:
                state = step(state, i)
            return state

        return run

    step = block(2, rng.integers(1, 4))

    def program(x, y, indices):
        return lax.scan(lambda state, i: (new := step(state, i), new[2]), (x, y, x[0]), indices)

    return program
