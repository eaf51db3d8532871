import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_clusterjit as cj
from tests.interpreter.oracle import check, interpreted, normal

MESH = jax.make_mesh((2, 4), ("a", "b"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
X = normal(8, 16)


def mapped(fun):
    return jax.shard_map(fun, mesh=MESH, in_specs=P("a", "b"), out_specs=P("a", "b"), check_vma=False)


def test_collectives():
    def fun(x):
        reduced = (
            lax.psum(x, "a"),
            lax.pmax(x, ("b", "a")),
            lax.psum(x, "b", axis_index_groups=[[0, 3], [1, 2]]),
        )
        gathered = lax.all_gather(x, "b", axis=1, tiled=True), lax.psum_scatter(x, "b", tiled=True)
        moved = lax.ppermute(x, "b", [(0, 1), (1, 3)]), lax.all_to_all(x, "b", 0, 1, tiled=True)
        looped = lax.fori_loop(0, 3, lambda _, c: lax.pmean(c, "b").at[0].add(lax.axis_index(("b", "a"))), x)
        return reduced, gathered, moved, looped

    check(mapped(fun), X, tolerance=1e-5)


def test_derivative_of_a_checked_map():
    loss = jax.shard_map(
        lambda x, w: lax.psum(jnp.sum((x @ w) ** 2), "a"), mesh=MESH, in_specs=(P("a"), P()), out_specs=P()
    )
    check(jax.grad(loss, (0, 1)), X, normal(16, 2), tolerance=1e-4)


def test_an_error_on_one_device_ends_the_others():
    def fail_once(rank):
        if rank == 2:
            raise KeyError("two")

    def fun(x):
        jax.debug.callback(fail_once, lax.axis_index("b"))
        return lax.psum(x, ("a", "b"))

    with pytest.raises(KeyError, match="two"):
        interpreted(mapped(fun))(X)


def test_each_device_has_its_own_channel():
    def fun(x):
        cj.send_to_host("corner", x[0, 0])
        return x

    with cj.Host() as host:
        interpreted(mapped(fun))(X)
        assert [host.drain("corner", device_ordinal=n) for n in range(8)] == [
            [x] for x in X[::4, ::4].ravel()
        ]


def test_results_are_placed_as_asked():
    rows = NamedSharding(MESH, P("a"))
    assert interpreted(jnp.sin, out_shardings=rows)(X).sharding == rows
    assert interpreted(jnp.sin)(jax.device_put(X, rows)).devices() == set(jax.devices("cpu"))
    result = interpreted(jnp.sin)(jax.device_put(X, jax.devices("cpu")[3]))
    assert result.committed and result.devices() == {jax.devices("cpu")[3]}
    assert not interpreted(jnp.sin)(X).committed


def test_explicit_shardings_are_part_of_the_type():
    with jax.set_mesh(
        jax.make_mesh((2, 4), ("a", "b"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    ):
        x = jax.device_put(X, P("a", "b"))
        check(lambda x: (x.T * 2, x.sum(1), jax.sharding.reshard(x, P("b")), 1.0), x, tolerance=1e-5)
    np.testing.assert_array_equal(x, X)
