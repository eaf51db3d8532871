"""Random programs give the same bits with every pass as with none, and leave their arguments alone."""

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from tests.interpreter.oracle import as_written, assert_same, interpreted, normal

# Each takes two square matrices and an index, and gives a third. They alias, update and cancel.
OPERATIONS = [
    lambda x, y, i: x + y,
    lambda x, y, i: x * 1.0 - 0.0 + jnp.zeros_like(y),
    lambda x, y, i: -(-x),  # noqa: B002
    lambda x, y, i: jax.nn.sigmoid(x),
    lambda x, y, i: x.T,
    lambda x, y, i: (x.T * y.T).T,
    lambda x, y, i: jnp.maximum(x.ravel(), 0.5).reshape(x.shape),
    lambda x, y, i: x[::-1],
    lambda x, y, i: jnp.broadcast_to(y[i], x.shape),
    lambda x, y, i: x.at[i].set(y[0]),
    lambda x, y, i: x.at[i].set(x[1]).at[1].set(x[i]),
    lambda x, y, i: x.at[i, 0].set(x[1, 1]).at[1, 1].set(x[i, 0]),
    lambda x, y, i: x.at[jnp.array([0, 2, 0])].add(y[:3]),
    lambda x, y, i: x.ravel().at[1:].set(y.ravel()[:-1]).reshape(x.shape),
    lambda x, y, i: lax.dynamic_update_slice(x, y[1:], (i, 0)),
    lambda x, y, i: jnp.where(i > 1, x, y),
    lambda x, y, i: lax.select(i > 1, x, y),
    lambda x, y, i: x + jnp.eye(len(x)),
]
KINDS = ["scan", "while", "cond", "jit", "checkpoint"]

picks = st.integers(0, 5)
programs = st.recursive(
    st.lists(st.tuples(st.integers(0, len(OPERATIONS) - 1), picks, picks), min_size=1, max_size=4),
    lambda inner: st.lists(
        st.tuples(
            st.integers(0, len(OPERATIONS) - 1) | st.tuples(st.sampled_from(KINDS), inner, st.integers(0, 3)),
            picks,
            picks,
        ),
        min_size=1,
        max_size=4,
    ),
    max_leaves=4,
)


def run(program, x, y, i):
    values = [x, y]
    for step, first, second in program:
        x, y = values[-1 - first % len(values)], values[-1 - second % len(values)]
        values += [OPERATIONS[step](x, y, i)] if isinstance(step, int) else nest(*step, x, y, i)
    return values[-1], values[-1 - program[0][1] % len(values)]


def nest(kind, program, trips, x, y, i):
    if kind == "scan":
        (x, y), rows = lax.scan(lambda c, n: (run(program, *c, n), c[0][0]), (x, y), jnp.arange(trips))
        return [y, x.at[:trips].set(rows)]
    if kind == "while":
        return lax.while_loop(lambda c: c[2] < trips, lambda c: (*run(program, *c), c[2] + 1), (x, y, 0))[:2]
    if kind == "cond":
        return lax.cond(i < trips, lambda: run(program, x, y, i), lambda: (y, x))
    return getattr(jax, kind)(lambda x, y: run(program, x, y, i))(x, y)


@settings(max_examples=150)
@given(programs, st.sampled_from([3, 3, 128, 513]))
def test_passes_keep_results(program, size):
    def fun(x, y, i):
        return run(program, x + 0.5, y, i)

    args = normal(size, size), normal(size, size, seed=1), np.int32(2)
    args[1][0, :3] = np.nan, -0.0, np.inf
    before = [x.copy() for x in args]
    with jax.enable_checks():
        optimized = interpreted(fun)
        results = optimized(*args), optimized(*args)
    expected = tuple(as_written(jax.make_jaxpr(fun)(*args), *args))
    assert_same(results, (expected, expected))
    np.testing.assert_equal(list(args), before)


def test_primitives_of_equinox():
    def f(x):
        x = eqxi.while_loop(lambda v: v.sum() < 9, lambda v: v * 2 + 1, x, max_steps=4, kind="bounded")
        return eqx.error_if(x, x[0] < 0, "negative")

    x = abs(normal(2, 3))
    assert_same(interpreted(jax.vmap(f))(x), jax.jit(jax.vmap(f))(x))
