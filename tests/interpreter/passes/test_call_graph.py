import jax
import jax.numpy as jnp
from jax import lax

from jax_clusterjit._ir.bodies import bodies
from jax_clusterjit._passes.call_graph import flatten_call_graph
from tests.interpreter.oracle import as_written, assert_same, normal


def test_each_call_site_owns_its_callee():
    callee = jax.jit(lambda x: lax.map(jnp.sin, x))

    def fun(x):
        for name in ("first", "second"):
            with jax.named_scope(name):
                x = callee(x)
        return x

    shared = jax.make_jaxpr(fun)(x := normal(3))
    flat = flatten_call_graph(shared)
    sines = [bodies(bodies(call)[0].jaxpr.eqns[0])[0].jaxpr.eqns[0] for call in flat.eqns]
    assert [str(eqn.source_info.name_stack).split("/")[0] for eqn in sines] == ["first", "second"]
    assert_same(as_written(flat, x), as_written(shared, x))
