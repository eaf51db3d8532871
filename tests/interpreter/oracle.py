"""Compares the interpreter with XLA."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

import jax_clusterjit as cj
from jax_clusterjit._interpreter import Executable, pipeline


def interpreted(fun, **options):
    return cj.jit(fun, backend="interpreter", **options)


def as_written(jaxpr, *operands):
    """The outputs when no pass runs, and no array is overwritten."""
    return Executable(jaxpr, without={"layout assignment", *dict(pipeline.PASSES)})(operands)


def assert_same(actual, expected, tolerance=0.0):
    """Equal structure, types and values. Without a tolerance, zeros must have the same sign too."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if want.dtype == jax.dtypes.float0:
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            continue
        assert type(got) is type(want)
        assert jax.typeof(got).str_short() == jax.typeof(want).str_short()
        assert jax.typeof(got).weak_type == jax.typeof(want).weak_type
        if jnp.issubdtype(want.dtype, jax.dtypes.prng_key):
            got, want = jax.random.key_data(got), jax.random.key_data(want)
        got, want = np.asarray(got), np.asarray(want)
        if not jnp.issubdtype(want.dtype, jnp.inexact):
            np.testing.assert_array_equal(got, want)
            continue
        got, want = (x.astype(complex if want.dtype.kind == "c" else float) for x in (got, want))
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
        if not tolerance:
            np.testing.assert_array_equal(np.signbit(got.real[want == 0]), np.signbit(want.real[want == 0]))


def check(fun, *args, tolerance=0.0):
    with no_compilation():
        actual = interpreted(fun)(*args)
    assert_same(actual, jax.jit(fun)(*args), tolerance)
    return actual


_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: (
        _compilations.append(event) if event.endswith("backend_compile_duration") else None
    )
)


@contextlib.contextmanager
def no_compilation():
    before = len(_compilations)
    yield
    assert len(_compilations) == before, "XLA compiled something"


def normal(*shape, dtype=np.float32, seed=0):
    generator = np.random.default_rng([seed, *shape])
    x = generator.normal(size=shape)
    return np.asarray(x + 1j * generator.normal(size=shape) if np.dtype(dtype).kind == "c" else x).astype(
        dtype
    )
