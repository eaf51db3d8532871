import concurrent.futures
import functools
import gc
import logging
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_clusterjit as cj
from tests.cache.test_key import with_slope

X = np.ones(4, np.float32)


def adder(amount, **options):
    return cj.jit(lambda x: x + amount, **options)


def test_new_lambdas_closures_and_partials_share_an_executable(compiles):
    def layer(weights, x):
        return jax.nn.relu(x.at[1:].add(weights[:3]))

    for _ in range(3):
        weights = np.arange(4000, dtype=np.float32)
        assert cj.jit(functools.partial(layer, weights))(X).tolist() == [1, 1, 2, 3]
        assert adder(2.0)(X).tolist() == [3] * 4
    assert len(compiles) == 2
    info = cj.cache_info()
    assert (info.hits, info.misses, info.entries) == (4, 2, 2) and info.bytes > weights.nbytes


def test_a_shared_executable_keeps_each_function_s_structure():
    assert cj.jit(lambda x: {"a": x + 1})(1.0) == {"a": 2}
    assert cj.jit(lambda x: [x[0] + 1])((1.0,)) == [2]
    assert cj.cache_info().entries == 1


def test_new_closures_share_under_transformations(compiles):
    for transform in (jax.grad, jax.vmap):
        counts = []
        for _ in range(2):
            transform(cj.jit(lambda x: jax.nn.relu(x * 3).sum()))(X)
            counts.append(len(compiles))
        assert counts[0] == counts[1]


def test_compiling_ahead_of_time_and_calling_compile_once(compiles):
    f, g = (cj.jit(lambda x, c=c: x.at[np.array([0, 2])].add(np.float32(c))) for c in (1, 2))
    assert f.lower(X).compile()(X).tolist() == f(X).tolist() == [2, 1, 2, 1]
    assert g(X).tolist() == g.lower(X).compile()(X).tolist() == [3, 1, 3, 1]
    assert len(compiles) == 2


def test_custom_derivatives_are_never_mixed_up():
    slope = [1.0]
    rule = jax.custom_jvp(lambda x: x)
    rule.defjvp(lambda primals, tangents: (primals[0], slope[0] * tangents[0]))
    for slope[0] in (2.0, 3.0):
        for inner in (rule, with_slope(slope[0])):
            f = cj.jit(lambda x, inner=inner: inner(x))
            assert (f(1.0), jax.grad(f)(1.0)) == (1, slope[0])


@pytest.mark.parametrize("size", [(), (1000,), (400_000,)])
def test_changing_a_closed_over_array_does_not_reach_an_equal_program(size):
    def reader(array):
        return cj.jit(lambda x: x * jax.jit(lambda: jnp.max(x[0] * array))() + jnp.min(x[0] * array))

    first, second = np.ones(size, np.float32), np.ones(size, np.float32)
    jax.vmap(reader(first))(X[None])
    reader(first)(X)
    first[...] = 5
    assert reader(second)(X)[0] == 2
    assert jax.vmap(reader(second))(np.ones((2, 4), np.float32))[0, 0] == 2
    assert reader(first)(X)[0] == 10


def spread(size):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "i")
    return jax.device_put(np.ones(size, np.float32), jax.NamedSharding(mesh, jax.P("i")))


def read(array, x):
    return (x * array).sum()


READERS = {
    "small": (lambda: jnp.ones(1000), read),
    "large": (lambda: jnp.ones(400_000), read),
    "in a nested jit": (lambda: jnp.ones(400_000), lambda a, x: jax.jit(lambda x: read(a, x))(x)),
    "indices": (lambda: jnp.ones(400_000, int), lambda a, x: jnp.zeros(2).at[a].add(x)[1]),
    "sharded": (lambda: spread(1000), read),
    "keys": (
        lambda: jax.random.split(jax.random.key(0), 9),
        lambda keys, x: x * jax.random.uniform(keys[x.astype(int)]),
    ),
    "held by a callback": (
        lambda: jnp.ones(3),
        lambda a, x: jax.pure_callback(functools.partial(np.dot, a), a, x, vmap_method="sequential").sum(),
    ),
}


@pytest.mark.parametrize("name", READERS)
def test_deleting_a_closed_over_array_does_not_break_an_equal_program(name):
    make, reader = READERS[name]
    first, second, x = make(), make(), jnp.float32(1)
    f, g = (cj.jit(lambda x, array=array: reader(array, x)) for array in (first, second))
    expected = reader(second, x)
    assert f(x) == g(x) == jax.vmap(f)(x[None]) == jax.vmap(g)(x[None]) == expected
    first.delete()
    assert g(x) == expected and jax.vmap(g)(jnp.stack([x, x])).tolist() == [expected] * 2


def test_a_huge_array_is_neither_hashed_nor_shared(monkeypatch):
    monkeypatch.setattr("jax_clusterjit._ir.fingerprint._MAX_HASHED_BYTES", 100)
    first, second = jnp.ones(99), jnp.ones(99)
    results = [cj.jit(functools.partial(read, array))(1.0) for array in (first, first, second)]
    assert results == [99] * 3 and cj.cache_info()[:2] == (1, 2)


def test_the_least_recently_used_is_evicted_and_freed(compiles):
    cj.set_cache_size(2)
    f, g, h = map(adder, (1.0, 2.0, 3.0))
    backend = jax.devices()[0].client
    gc.collect()
    before = len(backend.live_executables())
    for function in (f, f, g, g, f, h, f, h):
        function(X)
    assert (len(compiles), cj.cache_info().entries) == (3, 2)
    gc.collect()
    assert len(backend.live_executables()) <= before + 2
    assert g(X)[0] == 3 and len(compiles) == 4


@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap])
def test_a_call_that_stays_in_python_neither_counts_nor_keeps_its_executable(transform, compiles):
    f = transform(cj.jit(lambda x: (jax.debug.callback(id, x), x + 1)[1]))
    assert [f(X)[0] for _ in range(3)] == [2] * 3 and cj.cache_info()[:2] == (0, 1)
    count = len(compiles)
    cj.clear_cache()
    assert f(X)[0] == 2 and len(compiles) > count


def test_a_function_in_constant_use_is_never_evicted(compiles):
    cj.set_cache_size(4)
    hot = cj.jit(jnp.negative)
    for amount in range(10):
        hot(X), adder(amount)(X)
    assert len(compiles) == 11


def test_the_limit_in_bytes():
    cj.set_cache_size(max_bytes=1_000_000)
    for amount in range(4):
        adder(np.full((50_000, 1), amount, np.float32))(X)
        assert 200_000 < cj.cache_info().bytes <= 1_000_000
    cj.set_cache_size(max_bytes=1)
    assert cj.cache_info().entries == 1
    for size in (0, -1, 1.5, True, "1"):
        with pytest.raises(ValueError, match="max_entries must be a positive integer"):
            cj.set_cache_size(size)


def test_nothing_of_the_user_s_is_kept_alive():
    def use(array):
        def callback(x):
            return x

        def function(x):
            return jax.pure_callback(callback, x, x) + (x[0] * array).sum()

        cj.jit(function)(X)
        return [weakref.ref(value) for value in (function, array, callback)]

    cj.set_cache_size(2)
    references = [use(array(1000)) for array in (np.ones, jnp.ones)]
    gc.collect()
    assert [[reference() is None for reference in group[:1]] for group in references] == [[True]] * 2
    for amount in (1.0, 2.0):
        adder(amount)(X)
    gc.collect()
    assert [reference() for group in references for reference in group[:2]] == [None] * 4


def test_sessions_share_nothing(compiles):
    def function(x):
        return x * 2

    one, two = (cj.jit(function, session_id=session) for session in (1, "two"))
    one(X), two(X)
    cj.clear_cache(1)
    assert (len(compiles), cj.cache_info().entries) == (2, 1)
    two(X)
    assert len(compiles) == 2
    one(X)
    assert len(compiles) == 3
    with pytest.raises(TypeError, match="session_id"):
        cj.jit(function, session_id=None)


def test_each_way_to_clear_frees_the_executable(compiles):
    def function(x):
        return x * 3

    f = cj.jit(function)
    for number, clear in enumerate((cj.clear_cache, f.clear_cache), 1):
        f(X), cj.jit(function)(X)
        assert len(compiles) == number
        clear()
        assert (cj.cache_info().entries, cj.cache_info().bytes) == (0, 0)


def test_threads_that_miss_together_compile_once(compiles):
    barrier = threading.Barrier(8)

    def work(_):
        f = cj.jit(lambda x: jnp.sort(x * 7).cumsum())
        barrier.wait()
        return f(X).tolist()

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [[7, 14, 21, 28]] * 8
    assert len(compiles) == 1 and cj.cache_info()[:3] == (7, 1, 1)


def test_threads_may_clear_and_evict_while_others_call():
    cj.set_cache_size(2)
    functions = [adder(float(amount)) for amount in range(3)]

    def work(number):
        if number % 20 == 0:
            cj.clear_cache()
        return float(functions[number // 8 % 3](X)[0]) - number // 8 % 3

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(60))) == {1}


def test_a_program_that_does_not_compile_leaves_no_entry():
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        adder(1.0, compiler_options={"no_such_option": 1})(X)
    assert cj.cache_info().entries == 0


def test_a_miss_is_explained(caplog):
    adder(1.0)(X)
    with jax.explain_cache_misses(True), caplog.at_level(logging.WARNING, "jax_clusterjit"):
        adder(1.0)(X)
        adder(1.0)(X[:2])
        adder(1.0, session_id=4)(X)
        with jax.default_matmul_precision("highest"):
            adder(1.0)(X)
    shapes, session, config = (r.getMessage() for r in caplog.records if r.name == "jax_clusterjit")
    assert "shapes: float32[4] -> float32[2]" in shapes
    assert session.endswith(":\n  session_id: 0 -> 4")
    assert "jax_default_matmul_precision=highest" in config
