"""Constant indices that reach a backward pass as residuals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_clusterjit as cj
from tests.scatter.support import assert_same, has_scatter, ramp


def relax(u):
    return u.at[1:-1, 1:-1].set(u[2:, 1:-1] + u[:-2, 1:-1] - u[1:-1, 2:] - u[1:-1, :-2])


def repeated(step):
    return lambda u: lax.fori_loop(0, 2, lambda _, u: step(u), u)


def gradient(function):
    return jax.grad(lambda u: (function(u) ** 2).sum())


@pytest.mark.parametrize(
    ("function", "outside"), [(relax, True), (repeated(relax), False), (repeated(repeated(relax)), True)]
)
def test_the_backward_pass_of_a_stencil_has_no_scatter(function, outside):
    u = ramp(400, 400) % 3
    ours = jax.jit(gradient(cj.jit(function))) if outside else cj.jit(gradient(function))
    assert not has_scatter(ours.lower(u))
    assert_same(ours(u), jax.jit(gradient(function))(u), signed_zeros=False)


def moving(u):
    """Each step has constant indices, and others from a counter, a carry and a constant sequence."""

    def step(state, row):
        u, count, place = state
        u = u.at[1:, ::2].add(u[:-1, 1::2]).at[row].set(u[count]).at[place].multiply(2)
        return (u, count + 1, jnp.int32(3)), (jnp.arange(2), count)

    (u, *_), (same, counts) = lax.scan(step, (u, 0, jnp.int32(0)), np.array([4, 1, 2]))
    return lax.scan(lambda u, at: (u.at[at[0], at[1]].add(u[0, :2]), None), u, (same, counts))[0]


def in_shard_map(function):
    mesh = Mesh(jax.devices("cpu")[:2], ("columns",))
    return jax.shard_map(function, mesh=mesh, in_specs=P(None, "columns"), out_specs=P(None, "columns"))


def either(function):
    return lambda u: lax.cond(u[0, 1] > 0, function, lambda u: u, u)


OUTER = {
    "grad": gradient,
    "jvp of grad": lambda f: jax.jit(lambda u: jax.jvp(gradient(f), (u,), (u,))),
    "vmap of grad": lambda f: jax.jit(lambda u: jax.vmap(gradient(either(f)))(jnp.stack([u, -u]))),
    "shard_map": lambda f: jax.jit(gradient(in_shard_map(f))),
    "interpreter": lambda f: cj.jit(gradient(f), backend="interpreter"),
}


@pytest.mark.parametrize("outer", OUTER)
def test_only_what_is_constant_is_made_again(outer, every_legal_rewrite):
    u = jnp.asarray(ramp(6, 8) % 3)
    assert_same(OUTER[outer](cj.jit(moving))(u), OUTER[outer](jax.jit(moving))(u), signed_zeros=False)


def test_a_gradient_with_nothing_to_rewrite_is_lowered_as_it_was():
    ours, theirs = (jax.jit(gradient(jit(relax))).lower(ramp(6, 6)) for jit in (cj.jit, jax.jit))
    assert ours.as_text() == theirs.as_text()
