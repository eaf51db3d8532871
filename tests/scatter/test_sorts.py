"""Sorts by a plain comparison give the bits that ``jax.jit`` gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_clusterjit as cj
from jax_clusterjit._passes.scatter import cost


def keys(dtype, *shape, seed=0):
    """Many ties, among them all that are equal though their bits differ, and the ends of the range."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    bits = np.dtype(f"u{dtype.itemsize}")
    pool = [rng.integers(0, np.iinfo(bits).max, 8, bits), np.array([0, 1, 2], bits)]
    if dtype.kind == "f":
        special = np.array([np.inf, np.nan, np.finfo(dtype).tiny, 1], dtype).view(bits)
        pool += [special, special + 1]
    pool = np.concatenate(pool)
    sign = bits.type(1 << (8 * dtype.itemsize - 1))
    return rng.choice(np.concatenate([pool, pool ^ sign, ~pool, ~pool ^ sign]), shape).view(dtype)


def assert_same_bits(actual, expected):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_array_equal(*(np.asarray(x).view(f"u{x.dtype.itemsize}") for x in (got, want)))


def fires(function, *args):
    assert_same_bits(cj.jit(function)(*args), jax.jit(function)(*args))
    return "sort_plainly" in {rewrite.rule for rewrite in cj.explain(function, *args).rewrites}


@pytest.mark.usefixtures("every_legal_rewrite")
class TestWithoutTheCostModel:
    @pytest.mark.parametrize("dtype", ["bool", "int8", "int32", "uint32", "float32", "int64", "float64"])
    def test_a_key_with_a_payload(self, dtype):
        with jax.enable_x64("64" in dtype):
            assert fires(lambda k, v: lax.sort_key_val(k, v), keys(dtype, 300), keys("f4", 300, seed=1))

    @pytest.mark.parametrize(("dtype", "stable"), [("float32", True), ("float32", False), ("float64", True)])
    def test_lone_floats(self, dtype, stable):
        def sort(x):
            return jnp.sort(x, stable=stable)

        with jax.enable_x64("64" in dtype):
            awkward = keys(dtype, 300)
            plain = np.where(np.abs(awkward) >= np.finfo(dtype).tiny, awkward, 0)
            assert fires(sort, plain)
            for odd in (-0.0, np.finfo(dtype).smallest_subnormal, np.nan):
                x = np.where(np.arange(300) % 7 == 3, odd, plain).astype(dtype)
                assert_same_bits(cj.jit(sort)(x), sort(x))
            assert_same_bits(cj.jit(sort)(awkward), sort(awkward))

    def test_several_keys_along_a_leading_axis(self):
        operands = [keys(dtype, 70, 3, seed=seed) for seed, dtype in enumerate(["?", "f4", "i2", "i4"])]
        assert fires(lambda *arrays: lax.sort(arrays, 0, num_keys=3), *operands)

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: jnp.argsort(x, descending=True),
            lambda x: jax.grad(lambda x: jnp.sort(x) @ jnp.arange(100.0))(x),
            lambda x: jax.vmap(jnp.argsort, 1)(x.reshape(50, 2)),
            lambda x: jax.random.permutation(jax.random.key(x.argmax()), x),
            lambda x: lax.scan(lambda x, _: (x[jnp.argsort(-x)], x), x, length=3),
        ],
        ids=["descending", "grad", "vmap", "permutation", "scan"],
    )
    def test_in_programs(self, function):
        assert fires(function, np.random.default_rng(0).integers(-9, 9, 100).astype(np.float32))

    def test_only_the_body_of_a_shard_map_is_rewritten(self):
        def both(x):
            return jnp.sort(x), jnp.argsort(x), lax.sort_key_val(x, x[:, ::-1])

        mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
        x = jax.device_put(keys("f4", 2, 80), NamedSharding(mesh, P("x")))
        assert fires(jax.shard_map(both, mesh=mesh, in_specs=P("x"), out_specs=P("x")), x)
        assert not fires(both, x)

    def test_export(self):
        def both(x):
            return jnp.sort(x), jnp.argsort(x)

        x = keys("f4", 80)
        exported = jax.export.export(cj.jit(both), platforms=["cpu"])(x)
        assert "ui64" in exported.mlir_module()
        assert_same_bits(exported.call(x), both(x))

    def test_what_has_no_single_result_or_is_quick_already_is_left(self):
        assert not fires(functools.partial(jnp.argsort, stable=False), keys("f4", 100))
        assert not fires(lambda x: jnp.sort(x), keys("i4", 100))
        assert not fires(lambda x: jnp.argsort(x), keys("f2", 100))


@pytest.mark.parametrize("sort", [jnp.sort, jnp.argsort])
def test_rows_go_a_few_at_a_time_to_save_memory(sort):
    def function(x):
        return sort(x[::-1], axis=1)

    x = keys("f4", 2, 1100, 40)
    assert fires(function, x)
    ours, theirs = (jit(function).lower(x).compile().memory_analysis() for jit in (cj.jit, jax.jit))
    assert ours.temp_size_in_bytes - theirs.temp_size_in_bytes <= cost.MEMORY_SLACK * 2 * x.nbytes


def test_the_order_of_a_vector_is_packed_where_it_pays():
    def dispatch(x, rows):
        return rows[jnp.argsort(x)]

    assert fires(dispatch, keys("f4", 5000), keys("i4", 5000, 8))
    assert fires(jnp.argsort, keys("f4", 5000))
    assert not fires(dispatch, keys("f4", 100), keys("i4", 100, 8))
