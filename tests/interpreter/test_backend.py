"""``backend="interpreter"`` as its caller sees it."""

import concurrent.futures
import gc
import inspect
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

from tests.interpreter.oracle import as_written, assert_same, check, interpreted, no_compilation, normal

X = normal(4, 3)


def test_the_check_for_compilation_can_fail():
    with pytest.raises(AssertionError, match="XLA compiled"), no_compilation():
        jax.jit(lambda x: x * 17)(X)


def test_pytrees_scalars_and_weak_types():
    def fun(tree, scale=2):
        return {
            "sum": tree["x"] * scale + tree["pair"][0],
            "weak": tree["pair"][1] + 1,
            "none": None,
            "one": 1,
        }

    check(fun, {"x": X.astype(np.float64), "pair": (jnp.ones(3), 2.5)})
    check(fun, {"x": np.int64(3), "pair": (True, 1j)}, 3)


def test_static_and_keyword_arguments():
    fun = interpreted(lambda x, how, *, axis: getattr(jnp, how)(x, axis), static_argnames=("how", "axis"))
    assert_same(fun(X, "max", axis=0), jnp.max(X, 0))
    assert_same(fun(x=X, how="min", axis=1), jnp.min(X, 1))


def test_a_bad_argument_is_a_type_error():
    with pytest.raises(TypeError):
        interpreted(jnp.sin)("text")
    with pytest.raises(TypeError):
        interpreted(jnp.sin)(jax.ShapeDtypeStruct((2,), jnp.float32))


@pytest.mark.parametrize("transform", [jax.vmap, jax.jacfwd, jax.jacrev, jax.jit, jax.checkpoint])
def test_under_a_transformation(transform):
    def fun(x):
        return lax.scan(lambda c, v: (jnp.sin(c) + v, c), x[0], x)[1].at[0].mul(3.0)

    assert_same(transform(interpreted(fun))(X), transform(fun)(X), 1e-5)


def test_a_transformed_call_is_still_interpreted():
    fun, x, ones = interpreted(lambda x: jnp.cumsum(jnp.sin(x) * 19)), jnp.asarray(X[0]), jnp.ones(3)
    with no_compilation():
        jax.vjp(fun, x)[1](ones)
        jax.vmap(fun)(X)


def test_a_missing_rule_is_reported_before_anything_runs():
    mystery, seen = Primitive("mystery"), []
    mystery.def_abstract_eval(lambda x: x)

    def fun(x):
        jax.debug.callback(seen.append, x)
        return lax.cond(x.sum() > 1e9, lambda: mystery.bind(x), lambda: x)

    line = inspect.getsourcelines(fun)[1] + 2
    with pytest.raises(NotImplementedError, match=rf"'mystery'.*test_backend.py:{line}\b"):
        interpreted(fun)(X)
    assert not seen


@pytest.mark.parametrize("size", [4, 1 << 16])
def test_results_share_no_memory_with_arguments_or_each_other(size):
    table = np.ones(size, np.float32)
    fun = interpreted(lambda x: (x, x[::1].reshape(2, -1), table, x.at[0].set(5), (y := x + 1), y))
    x = np.asarray(jnp.ones(size)).copy()
    results = fun(x)
    assert (x == 1).all()
    x[:] = table[:] = -1
    assert all(result.min() >= 1 for result in (*results, fun(x)[2]))
    assert len({result.unsafe_buffer_pointer() for result in results}) == len(results)


def test_donation():
    x, y = jnp.ones(3), jnp.ones(4)
    result = interpreted(lambda x, y: x + y.sum(), donate_argnums=(0, 1))(x, y)
    assert (x.is_deleted(), y.is_deleted(), result.tolist()) == (True, False, [5, 5, 5])


def test_debug_nans():
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="find_nan"):
        interpreted(jnp.log)(-abs(X))


@pytest.mark.parametrize("run", ["optimized", "as written"])
def test_values_are_freed_after_their_last_use(run):
    def chain(x):
        firsts = []
        for _ in range(20):
            x = jnp.roll(jnp.sin(x), 1)
            firsts.append(x[:2] if run == "optimized" else x[0])
        return x, firsts

    x = np.ones(1 << 18, np.float32)
    jaxpr = jax.make_jaxpr(chain)(x)
    tracemalloc.start()
    interpreted(chain)(x) if run == "optimized" else as_written(jaxpr, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * x.nbytes


def test_a_dropped_function_frees_its_constants():
    table = jnp.arange(5.0)
    watch, fun = (
        weakref.ref(table),
        interpreted(lambda x, table=table: lax.fori_loop(0, 2, lambda _, c: c + table, x)),
    )
    fun(np.ones(5))
    del fun, table
    jax.clear_caches()
    gc.collect()
    assert watch() is None


def test_threads_share_a_function():
    fun = interpreted(lambda x, n: lax.fori_loop(0, 200, lambda i, c: c.at[i % 4].add(n), x))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: fun(np.zeros(4, int), n).tolist(), range(16)))
    assert results == [[50 * n] * 4 for n in range(16)]
