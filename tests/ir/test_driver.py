import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import JaxprTypeError, jaxpr_as_fun

from jax_clusterjit import _ir
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._ir.context import MAX_FOLDED_ELEMENTS

X = jnp.array([0.5, 1.0])


def sin_to_cos(eqn, context):
    return (
        Replacement(lambda x: lax.cos(x) * np.ones(2, "f"), eqn.invars)
        if eqn.primitive.name == "sin"
        else None
    )


def with_custom_vjp(f):
    f = jax.custom_vjp(f)
    f.defvjp(lambda x: (f(x), None), lambda _, g: (7 * g,))
    return f


NESTS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "custom_vjp": with_custom_vjp,
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
    "while": lambda f: lambda x: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1])), (0, x))[1],
    "cond": lambda f: lambda x: lax.cond(x[0] > 0, f, lambda x: x, x),
    "linear_solve": lambda f: lambda x: lax.custom_linear_solve(lambda x: x, x, lambda _, b: f(b)),
    "shard_map": lambda f: jax.shard_map(
        f, mesh=jax.sharding.Mesh(jax.devices("cpu")[:1], ("a",)), in_specs=jax.P("a"), out_specs=jax.P("a")
    ),
}


@pytest.mark.parametrize("nest", NESTS)
def test_reaches_into_higher_order_primitives(nest):
    before = jax.make_jaxpr(NESTS[nest](lambda x: lax.sin(x)))(X)
    after = _ir.rewrite(before, sin_to_cos)
    _ir.verify(before, after, "sin_to_cos")
    np.testing.assert_allclose(jax.jit(jaxpr_as_fun(after))(X)[0], NESTS[nest](lambda x: lax.cos(x))(X), 1e-6)


def test_keeps_custom_derivatives_and_source_lines():
    before = jax.make_jaxpr(with_custom_vjp(lambda x: lax.sin(x)))(X)
    after = _ir.rewrite(before, sin_to_cos)
    assert jax.grad(lambda x: jaxpr_as_fun(after)(x)[0].sum())(X).tolist() == [7, 7]
    old, new = (jaxpr.eqns[0].params["call_jaxpr"].eqns[0] for jaxpr in (before, after))
    assert _ir.source_line(new) == _ir.source_line(old)


def test_an_untouched_program_is_the_same_object():
    jaxpr = jax.make_jaxpr(jax.jit(jnp.tanh))(X)
    assert _ir.rewrite(jaxpr, sin_to_cos) is jaxpr


def test_the_verifier_catches_a_change_of_type():
    before = jax.make_jaxpr(lax.sin)(X)
    after = _ir.rewrite(before, lambda eqn, context: Replacement(lambda x: x[:1], eqn.invars))
    with pytest.raises(JaxprTypeError, match="shrink"):
        _ir.verify(before, after, "shrink")


def test_constants_fold_exactly_and_up_to_a_size():
    def function(x):
        return (jnp.arange(4)[::-1] - 2) * 3, jnp.arange(MAX_FOLDED_ELEMENTS + 1), jnp.sin(jnp.ones(1)), x + 1

    jaxpr = jax.make_jaxpr(function)(1)
    small, *others = (Context(jaxpr).constant(atom) for atom in jaxpr.jaxpr.outvars)
    assert small.tolist() == [3, 0, -3, -6]
    assert others == [None, None, None]


def test_a_shared_function_is_traced_once_for_each_type():
    shapes = []

    def cosine(x):
        shapes.append(x.shape)
        return lax.cos(x)

    def rule(eqn, context):
        return Replacement(cosine, eqn.invars) if eqn.primitive.name == "sin" else None

    jaxpr = _ir.rewrite(jax.make_jaxpr(lambda x: jnp.sin(jnp.sin(jnp.sin(x))[0]))(X), rule)
    np.testing.assert_allclose(jaxpr_as_fun(jaxpr)(X)[0], np.cos(np.cos(np.cos(0.5))), rtol=1e-6)
    assert shapes == [(2,), ()]


def test_passes_share_the_analysis_of_a_jaxpr_until_it_changes():
    jaxpr, contexts, analysed = jax.make_jaxpr(NESTS["scan"](jnp.sin))(X), {}, []

    def look(eqn, context):
        context.remember("look", lambda: analysed.append(context.caller is None))

    for rule in (look, look, sin_to_cos, look):
        jaxpr = _ir.rewrite(jaxpr, rule, contexts=contexts)
    assert analysed == [False, True, False, True]
