"""Guaranteed constants and dynamic shapes, with each other and with every other feature."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_clusterjit as cj
from tests.dynamic.conftest import full_precision  # noqa: F401
from tests.dynamic.oracle import array, assert_same, fallbacks

FEATURES = {
    "constants": {"guaranteed_const_argnums": (0, 1)},
    "dynamic": {"dynamic_shapes": (None, None, "n, _")},
    "both": {"guaranteed_const_argnums": (0, 1), "dynamic_shapes": ("_, _", "k", "n, _")},
}
OPTIONS = [
    {},
    {"scatter": "simple"},
    {"scatter": "all"},
    {"scatter": "off"},
    {"scope": "outer"},
    {"backend": "interpreter"},
    {"must_compile": False},
]


def model(w, rows, x):
    with cj.scope("inner"):
        y = x @ jnp.tanh(w @ w)
    return (y.at[rows].add(y.mean(0)).at[1:].set(y[:-1] + y[-1]).at[rows].multiply(2.0)).cumsum(0)


EXACT = jax.jit(model)


def cases():
    w, rows = array("3, 3", {}, 0), np.array([0, 3, -1, 6], np.int32)
    yield w, rows, array("5, 3", {}, 1)
    w[0, 0], rows[1] = 2, 2
    yield w, rows, array("5, 3", {}, 2)
    yield w, rows, jnp.asarray(array("7, 3", {}, 3))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("feature", FEATURES)
def test_options(feature, options):
    f = cj.jit(model, **FEATURES[feature], **options)
    for args in cases():
        np.testing.assert_allclose(f(*args), EXACT(*args), rtol=1e-4, atol=1e-5)
        assert "backend" in options or fallbacks(f, *args) == []


TRANSFORMS = {
    "jit": jax.jit,
    "cj.jit": functools.partial(cj.jit, **FEATURES["both"]),
    "grad": lambda f: jax.grad(lambda *args: f(*args).sum(), (0, 2)),
    "vmap": lambda f: (
        lambda w, rows, x: jax.vmap(f, (0, None, 0))(jnp.stack([w, -w]), rows, jnp.stack([x, x]))
    ),
    "best effort": functools.partial(cj.jit, must_compile=False),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("feature", FEATURES)
def test_transformations(feature, transform):
    f, oracle = (TRANSFORMS[transform](g) for g in (cj.jit(model, **FEATURES[feature]), EXACT))
    for args in list(cases())[:2]:
        assert_same(f(*args), oracle(*args))


def test_export_with_symbolic_shapes():
    args = next(cases())
    shapes = jax.export.symbolic_args_specs(args, (None, None, "b, _"))
    f = cj.jit(lambda w, rows, x: x @ jnp.tanh(w), **FEATURES["both"])
    for function in (f, jax.jit(f)):
        np.testing.assert_allclose(jax.export.export(function)(*shapes).call(*args), f(*args), rtol=1e-5)


@pytest.mark.parametrize("sends_rows", [False, True])
@pytest.mark.parametrize("feature", FEATURES)
def test_host_transfers(feature, sends_rows):
    def function(w, rows, x):
        cj.send_to_host("constant", jnp.tanh(w).sum())
        jax.lax.map(lambda row: cj.send_to_host("row", row), x)
        if sends_rows:
            cj.send_to_host("all", x)
        return model(w, rows, x) + cj.recv_from_host("shift", x[0, 0])

    f = cj.jit(function, **FEATURES[feature])
    with cj.Host() as host:
        host.feed("shift", map(np.float32, range(9)))
        for shift, (w, rows, x) in enumerate(cases()):
            np.testing.assert_allclose(f(w, rows, x), EXACT(w, rows, x) + shift, rtol=1e-4, atol=1e-5)
            np.testing.assert_allclose(host.drain("constant"), [np.tanh(w).sum()], rtol=1e-5)
            np.testing.assert_array_equal(host.drain("row"), x)
            np.testing.assert_array_equal(host.drain("all"), [x] if sends_rows else [])
            assert sends_rows or fallbacks(f, w, rows, x) == []


def test_programs_with_transfers_are_shared_and_cleared(compiles):
    def make():
        return cj.jit(lambda x: cj.send_to_host("x", x) or x + 1)

    f = make()
    with cj.Host() as host:
        f(1.0), make()(2.0)
        assert len(compiles) == 1
        cj.clear_cache()
        f(3.0).block_until_ready()
        assert len(compiles) == 2 and host.drain("x") == [1, 2, 3]


def test_new_sizes_reuse_the_work_on_constants():
    runs = []

    def note(w):
        runs.append(1)
        return w

    def function(w, x):
        return (x @ jax.pure_callback(note, w, w)).mean(0)

    f, w = cj.jit(function, guaranteed_const_argnums=0, dynamic_shapes=("k, k", "n, k")), array("3, 3", {}, 0)
    for n in (5, 6, 200, 1):
        x = array("n, 3", {"n": n}, 1)
        np.testing.assert_allclose(f(w, x), (x @ w).mean(0), atol=1e-5)
    assert len(runs) == 1
