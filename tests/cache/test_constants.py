import concurrent.futures
import gc
import itertools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_clusterjit as cj
from jax_clusterjit._ir import contains
from tests.dynamic.oracle import array, assert_same

pytestmark = pytest.mark.usefixtures("always_hoist")


def matrix(seed):
    return array("4, 4", {}, seed) + 4 * np.eye(4, dtype=np.float32)


X = array("4", {}, 9)


def solve(a, x):
    return jnp.linalg.solve(a @ a.T, x)


def counted(runs):
    def double(w):
        runs.append(1)
        return 2 * np.asarray(w)

    return lambda w, x: jax.pure_callback(double, w, w) @ x


@pytest.mark.parametrize("convert", [np.array, jnp.asarray])
def test_work_on_constants_runs_once_for_each_content(convert, compiles):
    runs = []
    f = cj.jit(counted(runs), guaranteed_const_argnums=0)
    for seed in (0, 0, 1, 0, 1):
        for x in (X, 2 * X, np.stack([X, X], 1)):
            np.testing.assert_allclose(f(convert(matrix(seed)), x), 2 * matrix(seed) @ x, rtol=1e-5)
    assert len(runs) == 2
    assert compiles.count("jit(<lambda>)") == 3


@pytest.mark.parametrize(
    "view", [lambda a: a, lambda a: a.T, lambda a: a[::-1], lambda a: a.astype(jnp.bfloat16)]
)
def test_a_numpy_array_may_change_in_place(view):
    def function(a, x):
        return solve(a.astype(float), x)

    f, a = cj.jit(function, guaranteed_const_argnames="a"), view(matrix(0))
    for change in (0, 0, 1, -1):
        a[2, 1] += change
        assert_same(f(a, X), jax.jit(function)(a, X))
        assert_same(f(x=X, a=a), jax.jit(function)(a, X))


def test_pytrees_scalars_keys_and_statics():
    def function(x, mode, params, scale):
        noise = jax.random.uniform(jax.random.split(params["key"])[1], (4,))
        keys = jax.random.split(params["key"])
        return (
            {mode: jnp.exp(scale) * x + noise + jax.random.bits(keys[x.argmax() % 2]) % 9},
            1 / scale,
            params["w"],
        )

    f = cj.jit(function, guaranteed_const_argnums=(2, -1), static_argnums=1)
    for seed, scale in [(0, 0.0), (0, -0.0), (1, 1)]:
        args = (X, "y", {"key": jax.random.key(seed), "w": matrix(seed)}, scale)
        for _ in range(2):
            assert_same(f(*args), jax.jit(function, static_argnums=1)(*args))


def in_scan(a, x):
    return lax.scan(lambda y, step: (solve(a, y) + step, y), x, a[0])


def in_while(a, x):
    return lax.while_loop(
        lambda y: y @ y < jnp.linalg.det(a), lambda y: 1 + 30 * abs(solve(a, y)) + abs(y), x
    )


def in_cond(a, x):
    return lax.switch(
        x.argmax() % 3, [lambda: solve(a, x), lambda: x, lambda: solve(a + 1, x) + in_scan(a, x)[0]]
    )


@pytest.mark.parametrize(
    "function", [solve, in_scan, in_while, in_cond, jax.grad(lambda a, x: solve(a, x).sum(), 1)]
)
def test_factorisations_leave_calls_loops_and_branches(function):
    f, a = cj.jit(function, guaranteed_const_argnums=0), matrix(0)
    for x in np.eye(4, dtype=np.float32)[:3]:
        assert_same(f(a, x), jax.jit(function)(a, x))
    with jax.enable_checks(True):
        rest = f._compiler.specialize((a, X), {}).jaxpr
        jax.extend.core.check_jaxpr(rest.jaxpr)
    assert not contains(rest, frozenset({"lu"}))


def test_every_kind_of_triangular_solve():
    flags = ("left_side", "lower", "transpose_a", "unit_diagonal")
    kinds = [dict(zip(flags, values, strict=True)) for values in itertools.product((False, True), repeat=4)]

    def function(a, b):
        return [lax.linalg.triangular_solve(a + 1, b if kind["left_side"] else b.T, **kind) for kind in kinds]

    a, b = matrix(0), array("4, 3", {}, 1)
    assert_same(cj.jit(function, guaranteed_const_argnums=0)(a, b), jax.jit(function)(a, b))


def test_a_branch_that_is_not_taken_neither_fails_nor_hangs():
    def fail(w):
        raise ValueError

    def function(w, x):
        return lax.cond(
            x > 0, lambda: x, lambda: jax.pure_callback(fail, w, w) + lax.while_loop(lambda v: v > 0, abs, w)
        )

    assert cj.jit(function, guaranteed_const_argnums=0)(jnp.float32(1), jnp.float32(2)) == 2


def test_effects_and_refs_happen_on_every_call():
    seen, total = [], jax.new_ref(0.0)

    def function(w, ref):
        jax.debug.callback(seen.append, w * 2)
        ref[...] += w * 2
        return ref[...]

    f = cj.jit(function, guaranteed_const_argnums=(0, 1))
    assert [f(1.0, total) for _ in range(3)] == [2, 4, 6]
    jax.effects_barrier()
    assert seen == [2, 2, 2]


def test_a_nan_that_is_only_stored_is_no_error():
    f = cj.jit(lambda w, x: jnp.where(x > 0, jnp.log(w), x), guaranteed_const_argnums=0)
    with jax.debug_nans(True):
        assert f(-1.0, -2.0) == -2


def test_trivial_work_is_repeated_in_place_of_a_look_up(monkeypatch):
    monkeypatch.undo()
    f = cj.jit(lambda a, x: solve(a, x), guaranteed_const_argnums=0)
    for size, entries in ((4, 1), (64, 4)):  # The larger has an early part, its results and the rest.
        a, x = np.eye(size, dtype=np.float32), np.ones(size, np.float32)
        assert [f(scale * a, x)[0] for scale in (2, 2)] == [0.25] * 2
        assert cj.cache_info().entries == entries


def test_broadcasts_are_not_stored():
    f = cj.jit(lambda w, x: jnp.broadcast_to(jnp.exp(w), x.shape) * x, guaranteed_const_argnums=0)
    assert f._compiler.specialize((X, np.ones((1000, 4))), {}).operands[0].shape == (4,)


def test_a_constant_result_may_be_donated():
    f = cj.jit(lambda w, x: (jnp.exp(w), x), guaranteed_const_argnums=0)
    for _ in range(4):
        result = f(X, 1.0)[0]
        np.testing.assert_allclose(result, np.exp(X), rtol=1e-6)
        result.delete()


def test_the_scatter_rules_see_constant_indices():
    def function(x, order):
        return x.at[order - 1].set(x * 2)

    f, x = cj.jit(function, guaranteed_const_argnums=1), array("100_000", {}, 0)
    order = np.arange(1, 100_001)
    for seed in (0, 1):
        np.random.default_rng(seed).shuffle(order)
        for _ in range(2):
            assert_same(f(x, order), jax.jit(function)(x, order))
    assert cj.explain(f, x, order).rewrites and not cj.explain(cj.jit(function), x, order).rewrites


def test_under_transformations_they_are_ordinary_arguments():
    f, a = cj.jit(solve, guaranteed_const_argnums=0), matrix(0)
    f(a, X)
    for transform in (
        jax.jit,
        lambda f: jax.grad(lambda a, x: f(a, x).sum(), (0, 1)),
        lambda f: lambda a, x: jax.vmap(f, (0, None))(jnp.stack([a, 2 * a]), x),
        lambda f: lambda a, x: f.lower(a, x).compile()(2 * a, x),
    ):
        assert_same(transform(f)(a, X), transform(jax.jit(solve))(a, X))
    with jax.disable_jit():
        assert_same(f(a, X), solve(a, X))


def test_devices_shardings_and_donation():
    def function(w, x):
        return jnp.tanh(w) * x

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "i")
    split, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("i"), jax.P()))
    f = cj.jit(function, guaranteed_const_argnums=0, donate_argnums=1)
    one, two = jax.devices("cpu")[1:3]
    for places in [
        (None, None),
        (one, None),
        (two, None),
        (None, two),
        (split, split),
        (None, split),
        (whole, split),
    ]:
        for _ in range(3):
            w, x = (jax.device_put(np.array(X), place) for place in places)
            expected, actual = jax.jit(function)(w, x), f(w, x + 0)
            assert_same(actual, expected)
            assert actual.sharding.is_equivalent_to(expected.sharding, 1)
    placed = cj.jit(function, guaranteed_const_argnums=0, in_shardings=(split, split), out_shardings=whole)
    for _ in range(2):
        assert placed(X, X).sharding == whole
        np.testing.assert_allclose(placed(X, X), function(X, X), rtol=1e-6)


def test_stored_values_count_and_are_evicted():
    f = cj.jit(lambda w, x: jnp.exp(w) @ x, guaranteed_const_argnums=0)
    cj.set_cache_size(max_bytes=5_000_000)
    references = []
    for value in range(12):
        w = jnp.asarray(np.full((250_000, 1), value / 10, np.float32))
        np.testing.assert_allclose(f(w, X[:1])[0], np.exp(value / 10) * X[0], rtol=1e-5)
        references.append(weakref.ref(w))
    del w
    gc.collect()
    assert 3_000_000 < cj.cache_info().bytes <= 5_000_000
    assert [reference() for reference in references] == [None] * 12
    assert sum(array.shape == (250_000, 1) for array in jax.live_arrays()) <= 4


def test_values_larger_than_the_cache_are_still_computed_once(compiles):
    cj.set_cache_size(1, max_bytes=1)
    runs = []
    f = cj.jit(counted(runs), guaranteed_const_argnums=0)
    for _ in range(5):
        f(matrix(0), X)
    assert len(runs) == 1 and len(compiles) == 2


def test_threads_do_the_work_once():
    runs = []
    f, a = cj.jit(counted(runs), guaranteed_const_argnums=0), matrix(0)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda scale: f(a, scale * X), np.arange(16, dtype=np.float32)))
    np.testing.assert_allclose(results, np.arange(16)[:, None] * (2 * a @ X), rtol=1e-5)
    assert len(runs) == 1


def test_clearing_forgets_the_values():
    runs = []
    f = cj.jit(counted(runs), guaranteed_const_argnums=0, session_id=3)
    for clear in (f.clear_cache, lambda: cj.clear_cache(3)):
        f(matrix(0), X), f(matrix(0), X)
        clear()
        assert cj.cache_info().entries == 0
    f(matrix(0), X)
    assert len(runs) == 3


@pytest.mark.parametrize("numbers", [None, [], np.int64(0), range(1)])
def test_arguments_are_numbered_as_for_static_argnums(numbers):
    assert cj.jit(lambda x: x, guaranteed_const_argnums=numbers, guaranteed_const_argnames=None)(1) == 1


def test_bad_options():
    for options, error, message in [
        ({"guaranteed_const_argnums": 2}, ValueError, "guaranteed_const_argnums"),
        ({"guaranteed_const_argnames": "b"}, ValueError, "guaranteed_const_argnames"),
        ({"guaranteed_const_argnums": "a"}, TypeError, "guaranteed_const_argnums"),
        ({"guaranteed_const_argnames": 0}, TypeError, "guaranteed_const_argnames"),
        ({"guaranteed_const_argnames": "a", "donate_argnums": 0}, ValueError, "'a'.*donated"),
    ]:
        with pytest.raises(error, match=message):
            cj.jit(solve, **options)
    with pytest.raises(TypeError, match="guaranteed constant a"):
        cj.jit(solve, guaranteed_const_argnums=0).cache_key(jax.ShapeDtypeStruct((4, 4), np.float32), X)
