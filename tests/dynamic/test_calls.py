import concurrent.futures
import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_clusterjit as cj
from tests.dynamic.oracle import array, assert_same, check, fallbacks


def rows(n, seed=0):
    return array("n, 3", {"n": n}, seed)


def center(x):
    return x - x.mean(0)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, lambda x: x.astype(np.float64)])
def test_nearby_sizes_share_one_trace_and_executable(convert, compiles):
    traces = []
    inputs = [convert(rows(n)) for n in range(2, 65)]
    f = cj.jit(lambda x: traces.append(1) or center(x), dynamic_shapes=["n, _"])
    compiles.clear()
    for x in inputs:
        np.testing.assert_allclose(f(x), center(np.asarray(x)), atol=1e-5)
    assert len(traces) == len(compiles) == cj.cache_info().entries == 1
    assert f.cache_key(inputs[3]) == f.cache_key(inputs[-1]) != f.cache_key(rows(65))
    assert f.cache_key(jax.ShapeDtypeStruct((9, 3), np.float32)) == f.cache_key(inputs[0])


def test_dear_programs_get_finer_buckets():
    def shapes(function, n):
        return cj.jit(function, dynamic_shapes=["n, _"]).cache_key(np.ones((n, 512), np.float32)).shapes[-1]

    assert shapes(lambda x: x[:, 0].sum(), 130) == "float32[256,512]"
    assert shapes(lambda x: x @ jnp.ones((512, 4096)), 130) == "float32[192,512]"
    assert shapes(lambda x: x @ jnp.ones((512, 4096)), 3) == "float32[8,512]"


@pytest.mark.parametrize("first_size", [9, 10])
def test_a_size_in_constant_use_gets_its_own_executable(compiles, first_size):
    f, x = cj.jit(center, dynamic_shapes=["n, _"]), rows(9)
    f(rows(first_size))
    for call in range(2000):
        result = f(x)
        assert call != 40 or len(compiles) == (2 if first_size == 9 else 1)
    assert len(compiles) == 2
    hits = cj.cache_info().hits
    f(x)
    assert cj.cache_info().hits == hits  # It no longer leaves C++.
    np.testing.assert_allclose(result, center(x), atol=1e-5)


def test_a_large_stencil_keeps_its_rewrites_and_soon_settles(compiles):
    f = cj.jit(lambda u: u.at[1:-1, 1:-1].set(u[2:, 1:-1] + u[:-2, 1:-1]), dynamic_shapes=["n, m"])
    u = np.ones((1000, 1000), np.float32)
    plan, operands = f._compiler._dynamic.plan((u,), {})
    padded = plan._program.stage(tuple(plan._pad(operands)), {}).as_traced().lower()
    assert "stablehlo.scatter" not in padded.as_text()
    assert {float(f(u)[-2, -2]) for _ in range(40)} == {2} and compiles.count("jit(<lambda>)") == 2


def test_no_tracing_allows_the_sizes_of_a_known_bucket():
    f = cj.jit(center, dynamic_shapes=["n, _"])
    f(rows(5))
    with jax.no_tracing():
        assert f(rows(6)).shape == (6, 3)
        with pytest.raises(RuntimeError, match="no_tracing"):
            f(rows(100))


@dataclasses.dataclass(frozen=True)
class Shape:
    sizes: tuple


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Sized:
    values: jax.Array
    shape: tuple = dataclasses.field(metadata={"static": True})


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + (x.shape[0] == 6),
        lambda x: x + (x.shape != (7, 3)),
        lambda x: x + 1 if x.shape[0] % 2 else x,
        lambda x: x + 1 if x.shape[0] > 6 else x[::-1],
        lambda x: x + (x.shape[0] in (6, 8)),
        lambda x: x + (Shape(x.shape) == Shape((6, 3))),
        lambda x: x * jnp.arange(20.0)[: x.shape[0], None],
        lambda x: x[:7].sum(0),
    ],
)
def test_python_may_branch_on_a_size(function):
    dynamic = cj.jit(function, dynamic_shapes=["n, _"])
    for n in (8, 6, 7):
        assert fallbacks(dynamic, rows(n)) == []
        assert_same(dynamic(rows(n)), function(jnp.asarray(rows(n))))


def test_sizes_may_be_compared_with_each_other():
    def function(x, y):
        return jnp.array_equal(x, y), x.sum() if x.shape[0] < y.shape[0] else y.sum()

    dynamic = cj.jit(function, dynamic_shapes=["n", "m"])
    for n, m in [(3, 5), (5, 3), (4, 4), (6, 9)]:
        assert_same(dynamic(np.ones(n), np.ones(m)), function(jnp.ones(n), jnp.ones(m)))
    assert dynamic.cache_key(np.ones(3), np.ones(5)) == dynamic.cache_key(np.ones(6), np.ones(9))


@pytest.mark.parametrize(
    ("function", "primitive"),
    [
        (lambda x: x / len(x), "python"),
        (lambda x: x + {6: 1}.get(x.shape[0], 0), "python"),
        (lambda x: x + len(f"{x.shape[0]}0"), "python"),
        (lambda x: Sized(x, x.shape), "jit"),
        (lambda x: x * np.arange(x.shape[0])[:, None], "python"),
        (lambda x: jnp.fft.fft(x, axis=0), "fft"),
        (lambda x: jax.pure_callback(np.flip, x, x), "pure_callback"),
        (lambda x: jax.random.normal(jax.random.key(0, impl="rbg"), x.shape), "random_bits"),
        (lambda x: jax.lax.reduce(x, 5.0, lambda a, b: a + b, [0]), "reduce"),
        (lambda x: jnp.ones(x.shape[0] % 4).sum(), "broadcast_in_dim"),
    ],
)
def test_without_a_rule_the_exact_shape_is_compiled_and_the_line_named(function, primitive):
    dynamic, x = cj.jit(function, dynamic_shapes=["n, _"]), rows(6)
    assert_same(dynamic(x), jax.jit(function)(x))
    (fallback,) = cj.explain(dynamic, x).shape_fallbacks
    assert (fallback.primitive, fallback.source) == (
        primitive,
        f"{__file__}:{function.__code__.co_firstlineno}",
    )


def test_the_old_threefry_gives_its_own_numbers():
    with jax.threefry_partitionable(False):
        check(lambda x: jax.random.uniform(jax.random.key(0), x.shape), ["n, 3"], [{"n": 5}], padded=False)


def test_short_axes_act_as_they_do_without_padding():
    f = cj.jit(lambda x: x[2:].max(0), dynamic_shapes=["n, _"])
    assert f(rows(5)).shape == (3,)
    for n in (0, 1, 2):
        with pytest.raises(ValueError, match="zero-size"):
            f(rows(n))


def test_pytrees_keywords_statics_and_expressions():
    def function(batch, mode, scale=2.0, *, shift=0):
        return {"mean": batch["x"].mean(0) * scale + shift, mode: batch["y"][0][::2] + batch["x"][:, 0]}

    f = cj.jit(function, dynamic_shapes=({"x": "(n, ...)", "y": "2*n,"}, None, None), static_argnums=1)
    for n in (4, 5):
        batch = {"x": rows(n), "y": [np.arange(2 * n)]}
        expected = jax.jit(function, static_argnums=1)(batch, "a", 3, shift=1.0)
        assert_same(f(batch, "a", 3, shift=1.0), expected)
        assert_same(f(shift=1.0, scale=3, batch=batch, mode="a"), expected)
        assert fallbacks(f, batch, "a") == fallbacks(f, mode="a", batch=batch) == []


def test_weak_types_devices_and_keys_are_kept():
    def function(x, key):
        return x * 2, x.sum() + jax.random.normal(key), key

    f, key = cj.jit(function, dynamic_shapes=["n", None]), jax.random.key(0)
    for x in (jnp.full(5, 1.0), jax.device_put(jnp.ones(5, jnp.bfloat16), jax.devices("cpu")[3])):
        assert fallbacks(f, x, key) == []
        actual, expected = f(x, key), jax.jit(function)(x, key)
        assert_same(actual[:2], expected[:2])
        assert actual[0].devices() == expected[0].devices() and actual[2] == key
    draw = jax.vmap(jax.random.normal)
    keys = jax.random.split(key, 5)
    assert_same(cj.jit(draw, dynamic_shapes=["n"])(keys), draw(keys))


def test_sharded_arrays_keep_their_sharding():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "i"), jax.P("i"))
    x = jax.device_put(rows(6), sharding)
    result = cj.jit(center, dynamic_shapes=["n, _"])(x)
    assert result.sharding.is_equivalent_to(sharding, 2)
    assert_same(result, center(x))


def test_a_function_may_close_over_an_array_on_a_mesh():
    whole = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "i"), jax.P())

    def function(x):
        return x * jax.lax.with_sharding_constraint(jnp.ones(3), whole)

    assert_same(cj.jit(function, dynamic_shapes=["n, _"])(rows(5)), jax.jit(function)(rows(5)))


def test_donation():
    x, total = jnp.ones(5), jnp.zeros(())
    with warnings.catch_warnings(action="error"):
        f = cj.jit(lambda x, t: (x + 1, t + x.sum()), dynamic_shapes=["n", None], donate_argnums=(0, 1))
        y, new_total = f(x, total)
    assert x.is_deleted() and total.is_deleted()
    assert f(y, new_total)[1] == 15


def test_refs():
    total = jax.new_ref(jnp.zeros(3))

    def add(ref, x):
        ref[...] += x.sum(0)

    f = cj.jit(add, dynamic_shapes=[None, "n, _"])
    f(total, np.ones((4, 3)))
    f(total, np.ones((5, 3)))
    assert total[...].tolist() == [9, 9, 9]


def test_checks_do_not_see_the_padding():
    f, x = cj.jit(lambda x: x / x, dynamic_shapes=["n"]), jnp.ones(5)
    for setting in (jax.debug_nans(True), jax.transfer_guard("disallow"), jax.disable_jit()):
        with setting:
            result = f(x)
        assert result.tolist() == [1] * 5


def test_threads_with_different_sizes_compile_once(compiles):
    f = cj.jit(center, dynamic_shapes=["n, _"])
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: f(rows(n)), range(2, 50)))
    assert len(compiles) == 1
    for n, result in enumerate(results, 2):
        np.testing.assert_allclose(result, center(rows(n)), atol=1e-5)


def test_clear_cache(compiles):
    f = cj.jit(center, dynamic_shapes=["n, _"])
    for clear in (f.clear_cache, cj.clear_cache):
        f(rows(5))
        clear()
        assert cj.cache_info().entries == 0
    f(rows(5))
    assert len(compiles) == 3


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (
            ("n, _", "n"),
            r"axis 0 of argument 1 \(y\['w'\]\) has size n, but its size is 4.*n = 5 by axis 0 of argument 0",
        ),
        (("n, 2", None), r"axis 1 of argument 0 \(x\) has size 2, but its size is 3"),
        (("2*n, _", None), r"axis 0 of argument 0 \(x\) has size 2\*n, but its size is 5"),
        (("n", None), r"argument 0 \(x\).*axis 1 is left out"),
        (("n, _, _", None), r"argument 0 \(x\).*no axis 2"),
        (("n + m, _", None), r"axis 0 of argument 0 \(x\).*m from n"),
        (("n, $", None), r"malformed shape 'n, \$' for argument 0"),
        ((None, {"v": "n"}), r"does not fit argument 1 \(y\)"),
        (("n, _",), "1 entries, but the function was called with 2"),
        (("n, _", None, None), "3 entries, but the function was called with 2"),
    ],
)
def test_a_spec_that_does_not_fit(specs, message):
    f = cj.jit(lambda x, y: x.sum(), dynamic_shapes=specs)
    for function in (f, jax.grad(f)):
        with pytest.raises(ValueError, match=message):
            function(rows(5), {"w": np.ones(4)})


def test_a_spec_of_the_wrong_kind():
    for specs in (5, [(None, 3)], {"x": "n"}):
        with pytest.raises(TypeError, match="dynamic_shapes"):
            cj.jit(center, dynamic_shapes=specs)
    with pytest.raises(ValueError, match=r"Argument 1 \(k\) is static"):
        cj.jit(lambda x, k: x, dynamic_shapes=["n", "m"], static_argnums=1)(np.ones(3), 2)


def test_errors_are_those_of_jax():
    f = cj.jit(lambda x: x if x.sum() > 0 else -x, dynamic_shapes=["n"])
    with pytest.raises(jax.errors.TracerBoolConversionError):
        f(np.ones(4))
    with pytest.raises(TypeError):
        cj.jit(center, dynamic_shapes=["n"])(jax.ShapeDtypeStruct((4,), np.float32))
    with pytest.raises(TypeError, match="abstract array"):
        cj.jit(lambda x, y: x, dynamic_shapes=["n", None])(np.ones(4), "text")
